"""`segment_reduce` across hardware. A segment's terms form one chain, which the initial value joins last."""

from math import inf, nan, prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.grouping import owners
from samebits.ops._core.reference.chain import chain_reduce
from samebits.ops._core.reference.order import Reduce, Segments, accumulator
from samebits.ops._core.registry import Served, implements

_PORTABLE: dict[str, Any] = {"name": "segment_reduce", "across": "hardware", "devices": ("CUDA", "CPU")}
_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -inf, "amin": inf}
_NAMES = {"max": "amax", "min": "amin"}


class _Lines(NamedTuple):
    """The lines along the axis, end to end. Before each line's segments lies a spare one, for rows that are in none."""

    rows: Tensor  # [terms, width], in the accumulator's type
    bounds: Tensor
    lines: int
    each: int  # a line's own segments

    def reduce(self, rows: Tensor, reduce: str, initial: float) -> Tensor:
        out = rows.new_full((len(self.bounds) - 1, rows.size(1)), initial)
        if rows.numel():
            segments = Segments(self.bounds, len(rows))
            backend.pick(chain_reduce, rows)(out[None], rows[None], segments, cast(Reduce, reduce), "include")
        return out

    def lengths(self) -> Tensor:
        return self.bounds.diff().to(self.rows.dtype)[:, None]

    def without_spares(self, x: Tensor) -> Tensor:
        return x[:-1].view(self.lines, self.each + 1, x.size(1))[:, 1:]

    def with_spares(self, x: Tensor) -> Tensor:
        out = self.rows.new_zeros(len(self.bounds) - 1, self.rows.size(1))
        self.without_spares(out).copy_(x.reshape(self.lines, self.each, out.size(1)))
        return out


def _lines(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int, checks: bool) -> _Lines | None:
    given = lengths if offsets is None else offsets
    if given is None or given.dtype not in INDEX_TYPES or data.dtype not in FLOATS or given.device != data.device:
        return None
    if not (-data.dim() <= axis < data.dim() and given.dim() == axis % data.dim() + 1):
        return None
    *leading, size = data.shape[: given.dim()]
    if [*given.shape[:-1]] != leading or (offsets is not None and not offsets.size(-1)):
        return None
    if offsets is None:
        if checks and ((given < 0).any() or (given.sum(-1) != size).any()):
            return None
        offsets = torch.nn.functional.pad(given.cumsum(-1), (1, 0))
    lines, count = prod(leading), offsets.size(-1) - 1
    starts = torch.arange(lines, device=data.device)[:, None] * size
    within = (offsets.reshape(lines, count + 1).clamp(0, size) + starts).flatten()
    bounds = torch.cat([within.new_zeros(1), within, within.new_full((1,), lines * size)])
    rows = data.reshape(lines * size, prod(data.shape[given.dim() :])).to(accumulator(data.dtype))
    return _Lines(rows, bounds, lines, count)


@implements("segment_reduce", all_forms=False, planned=False, **_PORTABLE)
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Tensor | None = None, indices: Tensor | None = None,
    offsets: Tensor | None = None, axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> Served:  # fmt: skip
    reduce = _NAMES.get(reduce, reduce)
    if reduce not in _IDENTITIES or indices is not None:
        return None
    if (lines := _lines(data, lengths, offsets, axis, not unsafe)) is None:
        return None
    start = _IDENTITIES[reduce] if initial is None else initial
    total = lines.reduce(lines.rows, "sum" if reduce == "mean" else reduce, start)
    if reduce == "mean":
        sizes = lines.lengths()
        total = torch.where(sizes == 0, nan if initial is None else initial, total / sizes)
    shape = [*data.shape]
    shape[axis] = lines.each
    return lines.without_spares(total).to(data.dtype).contiguous().view(shape), "chain"


@implements("_segment_reduce_backward", all_forms=False, planned=False, **_PORTABLE)
def segment_reduce_backward(
    grad: Tensor, result: Tensor, data: Tensor, reduce: str, *, lengths: Tensor | None = None,
    offsets: Tensor | None = None, axis: int = 0, initial: float | None = None,
) -> Served:  # fmt: skip
    """Terms that tie for an extreme share its gradient evenly."""
    reduce = _NAMES.get(reduce, reduce)
    if reduce not in _IDENTITIES or (lines := _lines(data, lengths, offsets, axis, False)) is None:
        return None
    if not data.numel():
        return data.new_zeros(data.shape), "chain"
    rows, shares = lines.rows, lines.with_spares(grad)
    owner = owners(lines.bounds, len(rows))

    def spread(x: Tensor) -> Tensor:
        return x.index_select(0, owner)

    if reduce in ("sum", "mean"):
        found = spread(shares if reduce == "sum" else shares / lines.lengths().clamp(min=1))
    elif reduce == "prod":
        # The product of the other factors, which can't be had by dividing where this one is zero.
        is_zero = rows == 0
        factors = rows.masked_fill(is_zero, 1)
        product = lines.reduce(factors, "prod", 1 if initial is None else initial)
        other_zeros = spread(lines.reduce(is_zero.to(rows.dtype), "sum", 0)) > is_zero
        found = (spread(shares * product) / factors).masked_fill(other_zeros, 0)
    else:
        wins = (rows == spread(lines.with_spares(result))) | rows.isnan()
        found = torch.where(wins, spread(shares / lines.reduce(wins.to(rows.dtype), "sum", 0)), 0)
    return found.to(data.dtype).contiguous().view(data.shape), "chain"
