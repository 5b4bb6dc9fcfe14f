"""Experiments that show whether a call repeats."""
