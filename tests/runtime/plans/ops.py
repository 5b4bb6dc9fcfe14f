"""Ops made for a test, with the launcher in front."""

import itertools

import torch

from samebits.runtime import dispatch, usage
from samebits.runtime.level import Level

LIBRARY = torch.library.Library("planned", "FRAGMENT")
NUMBERS = itertools.count()


def as_op(function, schema="(Tensor x) -> Tensor"):
    """The function as an op with a front, and the list of its real calls in Python."""
    name, real = f"op{next(NUMBERS)}", []
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, lambda *args: None, "CPU")

    def kernel(keys, *args):
        usage.count("test", "test")
        real.extend([args] * (type(args[0]) is torch.Tensor))
        return function(*args)

    dispatch.override(f"planned::{name}", "CPU", lambda below: kernel, planned_from=Level.OFF)
    return getattr(torch.ops.planned, name).default, real
