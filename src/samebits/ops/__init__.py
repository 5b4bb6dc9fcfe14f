"""Repeatable ops by name."""
