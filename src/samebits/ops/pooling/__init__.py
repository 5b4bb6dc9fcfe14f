"""Pooling, resizing and padding."""
