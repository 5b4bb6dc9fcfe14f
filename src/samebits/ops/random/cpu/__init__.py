"""C kernels."""
