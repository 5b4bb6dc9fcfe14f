"""The release, and the version of the bits that its kernels give."""

__version__ = "0.1.0"

# Goes up whenever a golden digest changes.
NUMERICS_VERSION = 1
