"""Softmax and the normalisation layers, on the sums of `reductions`."""
