"""Plain torch, which defines the bits."""
