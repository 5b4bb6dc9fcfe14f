"""Factorizations, solvers, Fourier transforms and distances, across batches and across hardware."""
