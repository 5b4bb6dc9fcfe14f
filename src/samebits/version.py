"""The release, and the version of the bits that its kernels give."""

__version__ = "0.1.0"

# The releases of torch that the tests have passed on.
TESTED_TORCH = ("2.11", "2.13", "2.14")

# Goes up whenever a golden digest changes.
NUMERICS_VERSION = 1
