"""Products and scans across hardware. Each takes ATen's arguments."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions import running
from samebits.ops.reductions.hardware import rounds
from samebits.ops.reductions.reference import log_sums
from samebits.ops.reductions.rows import HARDWARE, checked_dims


def _has_terms(x: Tensor, *args: object, **options: Any) -> bool:
    """A tensor with no dimensions is only copied."""
    return x.dim() > 0 and rounds(x, *args, **options)


_OURS: dict[str, Any] = {"only_if": _has_terms, **HARDWARE}

implements("cumsum", **_OURS)(running.cumsum)
implements("cumprod", given={"kind": "product"}, **_OURS)(running.running)
implements("prod", **_OURS)(running.prod)
implements("prod.dim_int", **_OURS)(running.prod)


@implements("_logcumsumexp", planned=False, **_OURS)
def logcumsumexp(x: Tensor, dim: int) -> Served:
    """Term by term in float64. A total is the greatest term so far plus `log1p` of the others' share."""
    if checked_dims(x, [dim]) is None or x.dtype not in FLOATS:
        return None
    terms = x.movedim(dim, 0).double().contiguous()
    tops = terms.cummax(0).values
    before = torch.cat([torch.full_like(tops[:1], -torch.inf), tops[:-1]])
    shares = (terms - before).abs().neg().masked_fill(terms == before, 0).exp().masked_fill(terms == -torch.inf, 0)
    backend.pick(log_sums.accumulate, x)(shares.view(len(terms), -1), (terms > before).view(len(terms), -1))
    totals = tops + shares.log1p()
    totals = totals if x.dtype == torch.float64 else totals.float().to(x.dtype)
    return totals.movedim(0, dim).contiguous(), "in_order"
