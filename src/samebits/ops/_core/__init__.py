"""What all families share: choosing and launching kernels, and ordered and exact sums."""
