"""Times workloads under default PyTorch, its deterministic flag and samebits."""
