"""Plain torch code that defines the bits of each kernel, and is the CPU path."""
