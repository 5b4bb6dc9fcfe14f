"""Measures what TF32 costs and saves at each line of a running program."""
