"""The discrete distributions. `randint`, `randperm`, `bernoulli` and their kin end in these."""

import math
import warnings

import torch
from torch import Generator, Tensor

from samebits.ops._core.dtypes import FLOATS, INTEGERS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.results import resized
from samebits.ops.random import drawing, formulas
from samebits.ops.random.drawing import RANDOM, fillable, suits
from samebits.ops.random.keys import draw_key
from samebits.ops.random.reference.philox import Key

_REALS = frozenset((*FLOATS, *INTEGERS, torch.bool))
_COUNTABLE = _REALS | {torch.uint16, torch.uint32, torch.uint64}
_LARGEST = 2**63 - 1


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype in FLOATS:
        return -int(torch.finfo(dtype).max), int(torch.finfo(dtype).max)
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, _LARGEST))


def _last_in_a_row(dtype: torch.dtype) -> int:
    """The dtype holds every integer from 0 to this."""
    return int(2 / torch.finfo(dtype).eps) if dtype in FLOATS else _limits(dtype)[1]


def _held_at_most(number: int, dtype: torch.dtype) -> int:
    """The nearest integer at or below this one that a float type holds."""
    dropped = max(number.bit_length() - _last_in_a_row(dtype).bit_length() + 1, 0)
    return number >> dropped << dropped


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _up_to(key: Key, like: Tensor, last: int) -> Tensor:
    """A flat tensor of integers from 0 to `last`. Those of 64 bits wrap around."""
    count, mask = like.numel(), (1 << last.bit_length()) - 1
    drawn = drawing.bits(key, like, count, torch.int64)[0]
    if last != mask and last < 2**32:
        # No value is more likely than another by over 2**-31 of its probability.
        return native(drawn.bitwise_and_(_LARGEST).remainder_, last + 1)
    drawn, round = drawn.bitwise_and_(_signed(mask)), 1
    while last != mask and (beyond := (drawn ^ -(2**63)) > last - 2**63).any():
        again = drawing.bits(key, like, count, torch.int64, range(round, round + 1))[0] & _signed(mask)
        drawn, round = torch.where(beyond, again, drawn), round + 1
    return drawn


@implements("random_", **RANDOM)
@implements("random_.from", **RANDOM)
def random_(x: Tensor, low: int = 0, end: int | None = None, *, generator: Generator | None = None) -> Served:
    if x.dtype not in _COUNTABLE or not fillable(x, generator):
        return None
    whole = low == -(2**63) and end is None
    high = _LARGEST if whole else _last_in_a_row(x.dtype) if end is None else end - 1
    least, most = _limits(x.dtype)
    if not least <= low <= high <= most:
        return None
    if x.dtype in FLOATS and not whole:
        if max(-low, high) > _last_in_a_row(x.dtype):
            warnings.warn(f"{x.dtype} lacks some integers from {low} to {high}, so they are rounded.", stacklevel=2)
        # Rounding must not leave the range.
        low, high = -_held_at_most(-low, x.dtype), _held_at_most(high, x.dtype)
        if low > high:
            return None
    if x.numel():
        drawn = _up_to(draw_key(x.device, generator), x, high - low).view(x.shape)
        drawn = native(drawn.add_, low) if low else drawn
        x.copy_(drawing.rounded(drawn.double(), x.dtype) if x.dtype in FLOATS else drawn)
    return x, "philox"


@implements("random_.to", **RANDOM)
def random_to_(x: Tensor, end: int, *, generator: Generator | None = None) -> Served:
    return random_(x, 0, end, generator=generator)


@implements("randperm.generator_out", **RANDOM, all_forms=False)
def randperm(n: int, *, generator: Generator | None = None, out: Tensor) -> Served:
    if out.dtype not in _REALS or not (0 <= n <= _last_in_a_row(out.dtype) + 1 and fillable(out, generator)):
        return None
    out.resize_(n)
    if n:
        ranks = drawing.bits(draw_key(out.device, generator), out, n, torch.int64)[0]
        out.copy_(native(torch.argsort, ranks, stable=True))
    return out, "philox"


@implements("bernoulli_.float", **RANDOM)
@implements("bernoulli_.Tensor", **RANDOM)
def bernoulli_(x: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Served:
    if x.dtype not in _REALS or not fillable(x, generator):
        return None
    if not isinstance(p, Tensor):
        if not 0 <= p <= 1:
            return None
        # The mask that dropout draws for 1 - p.
        return x.copy_(drawing.kept(draw_key(x.device, generator), x, 1 - p)) if x.numel() else x, "philox"
    if p.dtype not in FLOATS:
        return None
    if x.numel():
        # A copy, since it may share memory with x.
        p = p.detach().to(x.device, copy=True).expand(x.shape)
        torch._assert_async(((p >= 0) & (p <= 1)).all(), "bernoulli expects all probabilities to be in [0, 1]")
        drawing.fill(x, draw_key(x.device, generator), formulas.bernoulli, p, wide=True)
    return x, "philox"


@implements("bernoulli.out", **RANDOM, all_forms=False)
def bernoulli(p: Tensor, *, generator: Generator | None = None, out: Tensor) -> Served:
    return bernoulli_(resized(out, p.shape), p, generator=generator)


@implements("geometric_", **RANDOM)
def geometric_(x: Tensor, p: float, *, generator: Generator | None = None) -> Served:
    if x.dtype not in _REALS - {torch.bool} or not (0 < p < 1 and fillable(x, generator)):
        return None
    if x.numel():
        # Devices convert a number beyond an integer type differently.
        most = math.inf if x.dtype in FLOATS else _held_at_most(_limits(x.dtype)[1], torch.float64)
        drawing.fill(x, draw_key(x.device, generator), formulas.geometric, p, most, wide=True)
    return x, "philox"


@implements("poisson", **RANDOM)
def poisson(rate: Tensor, generator: Generator | None = None) -> Served:
    if rate.dtype not in FLOATS or not suits(generator, rate):
        return None
    torch._assert_async((rate >= 0).all(), "invalid Poisson rate, expected rate to be non-negative")
    counts = drawing.by_rejection(draw_key(rate.device, generator), formulas.poisson, rate)
    return drawing.rounded(counts, rate.dtype), "philox"


@implements("binomial", **RANDOM)
def binomial(count: Tensor, p: Tensor, generator: Generator | None = None) -> Served:
    if count.dtype not in FLOATS or p.dtype != count.dtype or p.device != count.device or not suits(generator, p):
        return None
    both = torch.broadcast_tensors(count, p)
    counts = drawing.by_rejection(draw_key(p.device, generator), formulas.binomial, *both)
    return drawing.rounded(counts, p.dtype), "philox"
