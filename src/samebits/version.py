"""The release, and the version of the bits that its kernels give."""

__version__ = "0.1.0"

# The releases of torch that the tests have passed on.
TESTED_TORCH = ("2.11", "2.13", "2.14", "2.15", "2.16")

# Goes up whenever a release changes a kernel's bits. Golden digests catch that, except in kernels whose bits differ
# between devices: there, a new tile size can be enough.
NUMERICS_VERSION = 1
