"""`samebits doctor`."""
