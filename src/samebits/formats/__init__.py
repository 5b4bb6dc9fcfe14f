"""What samebits stores and reads. It needs no torch."""
