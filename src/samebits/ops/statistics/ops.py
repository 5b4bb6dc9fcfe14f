"""Weighted counts, histograms and medians.

Under the flag PyTorch refuses these before it looks at the arguments, so the errors must be ours.
"""

from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import INDEX_TYPES, INTEGERS
from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.registry import Served, implements
from samebits.ops.statistics.reference import histc as histc_reference
from samebits.ops.statistics.reference import median as median_reference
from samebits.runtime import custom_ops, usage

_MOST_BINS = 2**30


@implements("bincount")
def bincount(index: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Served:
    if weights is None:
        return None
    if index.dim() != 1 or index.dtype not in INTEGERS or minlength < 0 or not index.numel():
        return torch.bincount(index, minlength=minlength), "empty"  # or PyTorch's error
    if weights.shape != index.shape or weights.device != index.device:
        raise RuntimeError(
            f"weights should be 1-d and have the same length as input ({len(index)}), on {index.device}; "
            f"got {list(weights.shape)} on {weights.device}"
        )
    lowest, highest = _extremes(index)
    if lowest < 0:
        raise RuntimeError(f"bincount only supports 1-d non-negative integral inputs; got {lowest}")
    weights = weights if weights.dtype == torch.float32 else weights.double()
    index = index if index.dtype in INDEX_TYPES else index.int()
    return _count(weights, index, max(highest + 1, minlength)), None


def _extremes(x: Tensor) -> list[Any]:
    both = x.new_empty(2)
    torch.aminmax(x, out=both.unbind())
    return both.tolist()


# An op, so that a plan serves it: the GPU has just been waited for, and idles until this has launched.
@torch.library.custom_op("samebits::weighted_count", mutates_args=())
def _count_op(weights: Tensor, index: Tensor, bins: int) -> Tensor:
    out = weights.new_full((bins,), 0)
    usage.count("bincount", scatter_into(out.view(1, -1, 1), index.view(1, -1, 1), weights.view(1, -1, 1), Rule("sum")))
    return out


_count = custom_ops.served(_count_op)


@implements("histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Served:
    if x.dtype not in (torch.float32, torch.float64):
        return None
    if not 0 < bins < _MOST_BINS:
        raise RuntimeError(f"torch.histc: bins must be > 0 and under {_MOST_BINS:,}; got {bins}")
    number: Any = np.float64 if x.dtype == torch.float64 else np.float32
    with np.errstate(over="ignore"):
        start, end = number(low), number(high)
    if start == end and x.numel():
        start, end = map(number, _extremes(x))
    if start == end:
        start, end = start - number(1), end + number(1)
    if not (isfinite(start) and isfinite(end)):
        raise RuntimeError(f"torch.histc: range of [{start}, {end}] is not finite; pass a finite min and max")
    if start >= end:
        raise RuntimeError(f"torch.histc: max must be larger than min; got {end} and {start}")
    if not x.numel():
        return x.new_zeros(bins), "empty"
    counts = backend.pick(histc_reference.histc, x)(x.contiguous().view(-1), bins, float(start), float(end))
    return counts.to(x.dtype), "integer"


@implements("median.dim", given={"skip_nan": False})
@implements("nanmedian.dim", name="median", given={"skip_nan": True})
def median(x: Tensor, dim: int, keepdim: bool = False, *, skip_nan: bool) -> Served:
    """The lower median, and the first place that holds it. PyTorch's kernel names whichever place is written last."""
    rows = x if x.dim() else x.unsqueeze(0)
    if not rows.size(dim):
        raise IndexError(f"median(): Expected reduction dim {dim} to have non-zero size.")
    if x.dtype == torch.bool or x.is_complex():
        raise NotImplementedError(f"median() is not implemented for {x.dtype}; convert it to a real number type")
    values, places = backend.pick(median_reference.median, x)(rows, dim % rows.dim(), skip_nan)
    if not (keepdim and x.dim()):
        values, places = values.squeeze(dim), places.squeeze(dim)
    return (values, places), "first"
