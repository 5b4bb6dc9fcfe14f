"""Across hardware, autocast and loss scaling follow one set of rules on every device and release."""

import functools

from samebits.mode.autocast import blocks, casts, libraries
from samebits.runtime import casting, private


@functools.cache
def install() -> None:
    """For the life of the process. Below the level, PyTorch's rules hold."""
    private.require("across='hardware'", casting.NAMES)
    casts.install()
    blocks.install()
    libraries.install()
