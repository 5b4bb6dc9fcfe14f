"""`reference.sketch` in C. It runs for most ops of a recording, so it is called directly and makes no tensor."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from samebits.ops._core.cpu.launch import build_of
from samebits.ops._core.native import native
from samebits.ops.digest.reference import sketch as reference
from samebits.ops.digest.reference.sketch import BUCKETS, Sums
from samebits.runtime import building
from samebits.runtime.watching import address_of

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
_Result = ctypes.c_double * (BUCKETS + 2)


@cache
def _built() -> Callable[..., None] | None:
    macros = {name: repr(getattr(reference, name)) for name in ("BUCKETS", "TILE", "TURNS", "MASKED")}
    macros |= {"FIRST": f"{reference.FIRST}u", "SECOND": f"{reference.SECOND}u"}
    try:
        function = building.load(build_of(Path(__file__).with_suffix(".c"), macros, "")).sketch
    except building.BuildError:
        return None
    function.argtypes, function.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 3, None
    return function


def sketch(x: Tensor, stride: int) -> Sums:
    """Of a contiguous tensor of any shape. With no compiler it takes the reference."""
    if (function := _built()) is None:
        return native(lambda: reference.sketch(x.detach().view(-1), stride))
    function(result := _Result(), address_of(x), x.numel(), stride, _TYPES[x.dtype])
    return Sums(result[:BUCKETS], result[BUCKETS], int(result[BUCKETS + 1]))
