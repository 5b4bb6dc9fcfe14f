"""Compares two traces or two reports, and says where and why they differ. It needs no torch."""
