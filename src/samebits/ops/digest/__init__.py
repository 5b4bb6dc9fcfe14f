"""The 64-bit digest of a tensor's bytes."""
