"""The C kernels of elementwise ops."""
