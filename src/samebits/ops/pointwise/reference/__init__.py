"""Elementwise ops in plain torch."""
