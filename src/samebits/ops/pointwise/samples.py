"""Calls of the elementwise ops. Their rows are no multiple of a vector's width."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, forward
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from samebits.ops._core.samples import by_row, small


def _of_one(draw: Draw, fn: Callable[..., Any], dtype: torch.dtype = F32, rows: int = 9, low: float = -6) -> Call:
    return forward(fn, draw.between(low, 6, rows, 202, dtype=dtype), rows=Axis((0,), 0))


def _padded(draw: Draw, fn: Callable[..., Any]) -> Call:
    return forward(fn, draw.between(-6, 6, 9, 45), rows=Axis((0,), 0), padded=Axis((1,), 1))


def _of_two(draw: Draw, fn: Callable[..., Any], dtype: torch.dtype = F32) -> Call:
    """The second is shared by all rows, as a rotary embedding's angles are."""
    return forward(fn, draw.values(9, 5, 23, dtype=dtype), draw.values(23, dtype=dtype), rows=Axis((0, None), 0))


def _mean_over_tokens(draw: Draw) -> Call:
    lengths = draw.index(9, 1, size=500, skewed=False) * 2 + 257
    return forward(torch.div, draw.values(9, 45, dtype=BF16), lengths, rows=Axis((0, 0), 0))


def _positions(draw: Draw, rows: int) -> Call:
    def numbered(x: Tensor) -> Tensor:
        return torch.arange(0.3, 0.3 + 0.1 * x.numel() + 1, 0.1, dtype=x.dtype, device=x.device)[: x.size(1)] + x

    return forward(numbered, draw.values(rows, 13), rows=Axis((0,), 0))


_gelu_tanh = partial(F.gelu, approximate="tanh")
_power = partial(torch.pow, exponent=0.3)
_scaled_sum = partial(torch.add, alpha=0.375)

BATCHES = {
    "activation": [
        small("elementary: sigmoid", _of_one, torch.sigmoid),
        small("elementary: gelu", _of_one, F.gelu),
        small("elementary: silu in bfloat16", _of_one, F.silu, BF16),
        small("elementary: glu in float16", _of_one, F.glu, F16),
        small("whole_vectors: gelu in float64", _of_one, F.gelu, F64),
        by_row("elementary: sigmoid", _padded, torch.sigmoid),
        by_row("elementary: silu", _padded, F.silu),
        by_row("elementary: gelu", _padded, F.gelu),
        by_row("elementary: gelu by tanh", _of_one, _gelu_tanh, rows=400),
        by_row("elementary: glu", _of_one, F.glu),
        by_row("whole_vectors: gelu in float64", _of_one, _gelu_tanh, F64, rows=400),
    ],
    "elementwise": [
        small("whole_vectors: power", _of_one, _power, low=0),
        small("whole_vectors: scaled sum in bfloat16", _of_two, _scaled_sum, BF16),
        by_row("whole_vectors: power", _of_one, _power, rows=400, low=0),
        by_row("whole_vectors: rsqrt in bfloat16", _of_one, torch.rsqrt, BF16, low=0),
        by_row("whole_vectors: scaled sum in bfloat16", _of_two, _scaled_sum, BF16),
        by_row("whole_vectors: complex product", _of_two, torch.mul, C64),
        by_row("whole_vectors: mean over tokens", _mean_over_tokens),
    ],
    "arange": [small("float64: tenths", _positions, 3), by_row("float64: tenths", _positions, 9)],
}
