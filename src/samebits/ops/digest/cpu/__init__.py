"""The sketch on a CPU."""
