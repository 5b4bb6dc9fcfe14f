"""Triton kernels. Each gives the bits of its namesake in `samebits.reference`."""
