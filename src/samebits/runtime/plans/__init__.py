"""Serves calls of our overrides from C++, without entering Python.

An override's host code is run once more, dry, on symbolic tensors and sizes. That records a plan: the
arithmetic that it did, the outcome of each comparison, and its allocations and launches. The plan then serves every
call for which the comparisons come out the same, whatever its sizes, and so gives the bits that Python would.
"""
