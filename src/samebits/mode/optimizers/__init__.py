"""Across hardware, optimizers, clipping and schedules compute in one way, whichever PyTorch picks for the device."""

import functools

from samebits.mode.optimizers import forms, host_math
from samebits.runtime import foreach, private


@functools.cache
def install() -> None:
    """For the life of the process. Below the level, each patch passes its calls on."""
    private.require("across='hardware'", foreach.NAMES)
    private.require("across='hardware'", forms.NAMES)
    forms.install()
    host_math.install()
