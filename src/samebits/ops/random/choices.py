"""`torch.multinomial`."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.random import drawing, formulas
from samebits.ops.random.drawing import RANDOM, suits
from samebits.ops.random.keys import draw_key
from samebits.ops.random.reference.keyed import MOST_CATEGORIES

# The open block of `keyed_sampling`, if there is one.
keyed_block: ContextVar[Any] = ContextVar("keyed_sampling", default=None)

_INVALID = "probability tensor contains either `inf`, `nan` or element < 0, or a row whose sum is 0"


def _is_not_keyed(*_: object, generator: Generator | None = None, **__: object) -> bool:
    """A keyed draw is the same on every device already."""
    return generator is not None or keyed_block.get() is None


@implements("multinomial", **RANDOM, only_if=_is_not_keyed)
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None
) -> Served:
    if weights.dtype not in FLOATS or weights.dim() not in (1, 2) or not suits(generator, weights):
        return None
    width = weights.size(-1)
    if not (0 < width <= MOST_CATEGORIES and count > 0 and (replacement or count <= width)):
        return None
    shape = *weights.shape[:-1], count
    if not weights.numel():
        return weights.new_empty(shape, dtype=torch.int64), "philox"
    shares = native(_shares, weights.detach().reshape(-1, width))
    key = draw_key(weights.device, generator)
    if replacement or count == 1:
        bits = drawing.bits(key, shares, len(shares) * count, torch.int64).view(-1, count)
        return native(_by_running_total, shares, bits).view(shape), "philox"
    arrivals = drawing.fill(torch.empty_like(shares), key, formulas.arrival, shares)
    return native(torch.argsort, arrivals, stable=True)[:, :count].contiguous().view(shape), "philox"


def _shares(rows: Tensor) -> Tensor:
    """In float64, with each row's largest weight as 1."""
    wide = rows.double().contiguous()
    least, most = wide.aminmax(dim=1, keepdim=True)
    torch._assert_async(((least >= 0) & (most > 0) & (most < torch.inf)).all(), _INVALID)
    return wide / most


def _by_running_total(shares: Tensor, bits: Tensor) -> Tensor:
    """The weights become integers, whose sums are exact in any order."""
    unit = float(1 << 62 - (shares.size(1) - 1).bit_length())
    running = (shares * unit).round_().long().cumsum_(1)
    total = running[:, -1:]
    target = ((bits & (2**53 - 1)).double() * (1 / 2**53) * total.double()).long()
    return torch.searchsorted(running, torch.minimum(target, total - 1), right=True)
