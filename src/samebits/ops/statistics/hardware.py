"""Medians, histograms and weighted counts across hardware. A CPU gets the bits that a GPU has at the default level."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import HALVES, INTEGERS
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.rows import HARDWARE, is_filled
from samebits.ops.statistics import ops

_MEDIAN: dict[str, Any] = {"name": "median", **HARDWARE}

implements("median.dim", given={"skip_nan": False}, **_MEDIAN)(ops.median)
implements("nanmedian.dim", given={"skip_nan": True}, **_MEDIAN)(ops.median)


@implements("median", only_if=is_filled, given={"skip_nan": False}, **_MEDIAN)
@implements("nanmedian", only_if=is_filled, given={"skip_nan": True}, **_MEDIAN)
def median_of_all(x: Tensor, *, skip_nan: bool) -> Served:
    served = ops.median(x.reshape(-1), 0, skip_nan=skip_nan)
    return served and (served[0][0], served[1])


def _is_weighted(index: Tensor, weights: Tensor | None = None, *_: object, **__: object) -> bool:
    return weights is not None


implements("bincount", only_if=_is_weighted, **HARDWARE)(ops.bincount)


@implements("histc", **HARDWARE)
def histc(x: Tensor, *args: Any) -> Served:
    """PyTorch takes half types only on a CPU, and integers only on a GPU."""
    wide = torch.float32 if x.dtype in HALVES else torch.float64 if x.dtype in INTEGERS else x.dtype
    served = ops.histc(x.to(wide), *args)
    return served and (served[0].to(x.dtype), served[1])
