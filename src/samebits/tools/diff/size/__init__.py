"""Tells rounding from a real change. docs/internals/sizes.md explains how."""
