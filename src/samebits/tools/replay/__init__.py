"""`samebits replay`: runs one recorded step again from its snapshot, proves that it is the same, and explains it."""
