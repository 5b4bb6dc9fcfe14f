"""Calls of the elementwise ops. Their rows are no multiple of a vector's width."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, backward, forward
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from samebits.ops._core.samples import about, any_shape, by_row, small, typical, upto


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


def _swept(draw: Draw, fns: str, dtype: torch.dtype = F32, low: float = -4, high: float = 4) -> Call:
    """Functions of one argument, by name."""
    found = [getattr(F, name, None) or getattr(torch, name) for name in fns.split()]
    return forward(lambda x: [fn(x) for fn in found], draw.between(low, high, 150, dtype=dtype))


def _gradient(draw: Draw, fn: Callable[..., Any], dtype: torch.dtype = F32) -> Call:
    x = draw.between(-4, 4, 5, 30, dtype=dtype)
    return backward(fn, x, upstream=draw.upstream(dtype=dtype), signed_zeros=False)


def _broadcast(draw: Draw, fn: Callable[..., Any], batch: int, width: int, dtype: torch.dtype = F32) -> Call:
    x = draw.values(batch, 3, width, dtype=dtype).transpose(0, 1)
    return forward(fn, x, draw.values(width, dtype=dtype), rows=Axis((1, None), 1))


def _picked(draw: Draw) -> Call:
    def pick(a: Tensor, b: Tensor) -> list[Tensor]:
        return [a.relu(), a.clamp(-0.5, 0.25), torch.maximum(a, b), torch.minimum(a, b)]

    return forward(pick, draw.values(200, special=90), draw.values(200, special=90), signed_zeros=False)


def _spaced(draw: Draw) -> Call:
    def spaced(x: Tensor) -> list[Tensor]:
        like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
        return [torch.arange(0.3, 9, 0.1, **like), torch.linspace(0.1, 7, 50, **like)]

    return forward(spaced, draw.values(1))


def _rotated(draw: Draw) -> Call:
    def rotate(x: Tensor, angles: Tensor) -> Tensor:
        return torch.view_as_real(x * torch.polar(torch.ones_like(angles), angles))

    return forward(rotate, draw.values(3, 20, dtype=C64), draw.between(0, 5000, 20))


def _truncated(draw: Draw) -> Call:
    return forward(Tensor.int, draw.between(-99, 99, 100))


def _divided(x: Tensor, y: Tensor) -> list[Tensor]:
    return [x / 3, torch.addcmul(x, x, y, value=0.3), torch.addcdiv(x, x, y.abs() + 1), torch.lerp(x, y, 0.7), x % 0.25]


HARDWARE = {
    "arithmetic": [
        typical("formula: scaled sum in bfloat16", _broadcast, _scaled_sum, 5, 24, BF16),
        small("formula: quotients and fused products", _of_two, _divided),
        small("formula: rotary frequencies", _of_one, partial(torch.pow, 10000), rows=1),
        any_shape("formula: scaled sum", _broadcast, _scaled_sum, upto(40), about(64)),
        by_row("formula: scaled sum in bfloat16", _of_two, _scaled_sum, BF16),
    ],
    "bounds": [small("formula: special values", _picked)],
    "function": [
        small("formula: common", _swept, "exp tanh sigmoid erf sin cos"),
        small("formula: of positive numbers", _swept, "log sqrt rsqrt", low=0),
        small("formula: float64", _swept, "exp cos", F64),
        small("formula: erfinv", _swept, "erfinv", low=-1, high=1),
        by_row("formula: tanh", _padded, torch.tanh),
    ],
    "activation": [
        small("formula: common", _swept, "gelu silu elu leaky_relu softplus"),
        small("formula: gelu by tanh", _of_one, _gelu_tanh, rows=1),
        small("formula: bfloat16", _swept, "gelu silu", BF16),
        by_row("formula: gelu", _padded, F.gelu),
    ],
    "activation_backward": [
        small("formula: gelu", _gradient, F.gelu),
        small("formula: gelu by tanh", _gradient, _gelu_tanh),
        small("formula: silu in bfloat16", _gradient, F.silu, BF16),
        small("formula: tanh", _gradient, torch.tanh),
    ],
    "composed": [small("of others: power of two", _gradient, partial(torch.pow, 2))],
    "range": [small("formula: tenths", _spaced)],
    "complex": [small("formula: rotary embedding", _rotated)],
    "cast": [small("in two steps: to int32", _truncated)],
}
