"""Compares the files that two runs wrote, by value. It needs no torch. docs/results.md has the rules."""
