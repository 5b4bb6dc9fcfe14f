"""The CPU's kernels, in C: how they are built and launched, and those that several families share."""
