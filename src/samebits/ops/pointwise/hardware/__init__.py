"""Elementwise ops across hardware. Each is a formula, which `_core/elementwise.py` runs on any device."""
