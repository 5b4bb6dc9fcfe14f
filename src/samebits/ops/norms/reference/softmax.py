"""Softmax of float32 or narrower rows. The exponentials are added as integers, so masked entries move no bit."""

import torch
from torch import Tensor

from samebits.ops._core.reference import elementary
from samebits.ops.reductions.reference.totals import BITS, integer_sum
from samebits.ops.reductions.rows import around


def softmax(out: Tensor, x: Tensor, dim: int, log: bool) -> None:
    """Both tensors are contiguous, and not empty. A row whose greatest element is not finite gives NaN."""
    rows = around(x, dim).float()
    top = rows.amax(-1, keepdim=True)
    below = rows - top
    exps = elementary.exp(below)
    total = (integer_sum(exps.double() * 2.0**BITS) * 2.0**-BITS)[..., None]
    result = below - elementary.log(total.float()) if log else exps * total.reciprocal().float()
    around(out, dim).copy_(result.masked_fill(~top.isfinite(), torch.nan))
