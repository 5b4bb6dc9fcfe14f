"""Quantiles across hardware, above autograd. Some releases select them on a CPU, with their own rule for ties."""

import torch
from torch import Tensor

from samebits.ops._core.registry import Served, implements
from samebits.ops._core.results import deliver
from samebits.ops.reductions.rows import HARDWARE, checked_dims, reduced_shape

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def quantile(
    x: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *,
    interpolation: str = "linear", out: Tensor | None = None, skip_nan: bool,
) -> Served:  # fmt: skip
    dims = checked_dims(x, None if dim is None else [dim])
    if dims is None or not x.numel() or x.dtype not in (torch.float32, torch.float64):
        return None
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS) or not (isinstance(q, Tensor) or 0 <= q <= 1):
        return None
    shares = q if isinstance(q, Tensor) else x.new_full((), q)
    if shares.dim() > 1 or (shares.dtype, shares.device) != (x.dtype, x.device):
        return None
    torch._assert_async(((shares >= 0) & (shares <= 1)).all(), "quantile() q values must be in the range [0, 1]")

    rows = (x.movedim(dims[0], -1) if len(dims) == 1 else x.flatten()).sort().values
    length, known = rows.size(-1), (rows == rows).sum(-1, keepdim=True)
    ranks = shares.reshape(-1).double() * (known - 1).clamp(min=0)
    # NaNs come last.
    ranks = ranks if skip_nan else ranks.masked_fill(known < length, length - 1)
    below = _ROUNDINGS.get(interpolation, torch.floor)(ranks.detach())
    result = rows.gather(-1, below.long())
    if interpolation not in _ROUNDINGS:
        weights = torch.full_like(ranks, 0.5) if interpolation == "midpoint" else ranks - below
        result = result.lerp(rows.gather(-1, ranks.detach().ceil().long()), weights.to(x.dtype))
    result = result.movedim(-1, 0).reshape([*shares.shape, *reduced_shape(x, dims, keepdim)])
    return deliver("quantile", result.clone(memory_format=torch.contiguous_format), out), "sorted"


for _op in ("quantile", "nanquantile"):
    for _overload in ("", ".scalar", ".out", ".scalar_out"):
        _given = {"skip_nan": _op == "nanquantile"}
        implements(_op + _overload, name="quantile", composite=True, planned=False, given=_given, **HARDWARE)(quantile)
