"""Causal convolution and linear recurrences."""
