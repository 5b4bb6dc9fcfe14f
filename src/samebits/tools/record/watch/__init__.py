"""Hooks on what a script does besides ops. Each takes notes, and in an experiment makes one suspect harmless."""
