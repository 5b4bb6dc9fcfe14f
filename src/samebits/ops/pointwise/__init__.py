"""Elementwise ops on the CPU, whose vector and scalar loops in PyTorch give different bits."""
