"""Conversions that C leaves to the processor. They give what they do on x86, where PyTorch's kernel stays."""

import platform
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import INTEGERS
from samebits.ops._core.elementary.terms import Term, where
from samebits.ops._core.elementwise import apply
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements

_DEVICES = ("CUDA",) if platform.machine() in ("x86_64", "AMD64") else ("CUDA", "CPU")
_WHOLE = frozenset((*INTEGERS, torch.uint16, torch.uint32))
# PyTorch converts to these by way of int64, and to the others by way of int32.
_BY_INT64 = torch.int64, torch.uint8, torch.uint32


def _in_range(x: Term, limit: Term) -> Term:
    return where(abs(x) < limit, x, -limit)


def _differs(target: Tensor, source: Any, *_: Any) -> bool:
    if not isinstance(source, Tensor):
        return False
    if target.dtype in _WHOLE:
        return source.dtype.is_floating_point
    return target.dtype == torch.float16 and source.dtype == torch.float64


@implements("copy_", name="cast", across="hardware", devices=_DEVICES, all_forms=False, only_if=_differs, planned=False)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Served:
    """NaN, and what is out of range, becomes the least integer, where a GPU would take the nearest.

    An ARM processor would round float64 straight to float16, and the others go through float32.
    """
    if target.dtype == torch.float16:
        return native(lambda: target.copy_(source.float(), non_blocking)), "in two steps"
    between = torch.int64 if target.dtype in _BY_INT64 else torch.int32
    real = torch.float64 if source.dtype == torch.float64 else torch.float32
    safe = apply(_in_range, native(source.resolve_neg), -torch.iinfo(between).min, dtype=real)
    return native(lambda: target.copy_(safe.to(between), non_blocking)), "in two steps"
