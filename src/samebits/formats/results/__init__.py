"""Compares the files that two runs wrote, by value. It needs no torch. docs/reference/comparison.md has the rules."""
