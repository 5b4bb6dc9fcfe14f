"""Factorizations, solvers, Fourier transforms and distances across batches."""
