"""Plain torch code that defines the kernels' bits, and serves the CPU."""
