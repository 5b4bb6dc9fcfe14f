"""Compares two traces or two reports, and says where and why they part. It needs no torch."""
