"""Sample calls of the dense products, their composites and the recurrent layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.calls import Axis, Call, backward, forward
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.samples import about, any_shape, by_row, small, typical, upto

_ROWS = Axis((0,), 0)


def _linear(draw: Draw, rows: int, inner: int, columns: int, dtype: torch.dtype = F32, bias: bool = False) -> Call:
    shapes = [(rows, inner), (columns, inner), (columns,)][: 2 + bias]
    return forward(functional.linear, *(draw.values(*shape, dtype=dtype) for shape in shapes), rows=_ROWS)


def _of(
    draw: Draw,
    /,
    fn: Callable[..., Any],
    *shapes: tuple[int, ...],
    dtype: torch.dtype = F32,
    special: int = 0,
    **fields: Any,
) -> Call:
    return forward(fn, *(draw.values(*shape, dtype=dtype, special=special) for shape in shapes), **fields)


def _weighted_values(draw: Draw, heads: int, queries: int, keys: int, width: int, dtype: torch.dtype = F32) -> Call:
    shapes = (heads, queries, keys), (heads, keys, width)
    return _of(draw, torch.bmm, *shapes, dtype=dtype, rows=Axis((1,), 1), padded=Axis((2, 1), None))


def _einsum(equation: str) -> Callable[..., Tensor]:
    return partial(torch.einsum, equation)


def _chained(*factors: Tensor) -> Any:
    return torch.linalg.multi_dot(factors)


def _last_token(x: Tensor, weight: Tensor) -> Tensor:
    return x[:, -2:] @ weight


def _recurrent(draw: Draw, op: Callable[..., Any], gates: int, batch: int, steps: int = 4, width: int = 24) -> Call:
    def run(x: Tensor, hidden: Tensor, *weights: Tensor) -> Any:
        return op(x, (hidden, hidden) if gates == 4 else hidden, weights, True, 1, 0.0, x.requires_grad, True, False)

    shapes = [(gates * width, width)] * 2 + [(gates * width,)] * 2
    weights = [draw.between(-0.3, 0.3, *shape) for shape in shapes * 2]
    return forward(run, draw.values(steps, batch, width), draw.values(2, batch, width), *weights, rows=Axis((1, 1), 1))


_SCALED = {"beta": 0.5, "alpha": -1.5}

BATCHES = {
    "mm": [
        typical("linear in bfloat16", _linear, 40, 136, 72, BF16),
        small("large tiles", _linear, 200, 72, 264, BF16),
        small("a few rows", _of, torch.mm, (3, 72), (72, 136), dtype=F16),
        small("tiles that overlap", _linear, 70, 72, 16, BF16),
        small("transposed tiles that overlap", _linear, 37, 72, 40, BF16),
        typical("segments", _linear, 9, 1100, 24, bias=True),
        small("float16, odd sizes", _of, torch.mm, (5, 37), (37, 19), dtype=F16),
        small("float64", _linear, 3, 21, 5, F64, bias=True),
        small("special values", _of, torch.mm, (20, 5), (5, 20), special=100),
        small("scaled", _of, partial(torch.addmm, **_SCALED), (7, 1), (7, 50), (50, 9)),
        small("matrix by vector", _of, torch.addmv, (33,), (33, 50), (50,)),
        any_shape("linear", _linear, upto(3000), about(1024), about(256), BF16, bias=True),
        any_shape("linear in float32", _linear, upto(3000), about(1024), about(256)),
        *(by_row(f"linear in {x}", _linear, 70, 1100, 90, x, bias=True) for x in (F32, BF16, F16, F64)),
        by_row("columns", _of, torch.mm, (50, 600), (600, 40), dtype=BF16, rows=Axis((None, 1), 1)),
        by_row("matrix by vector", _of, torch.mv, (50, 600), (600,), rows=_ROWS),
    ],
    "bmm": [
        typical("weighted values", _weighted_values, 2, 20, 45, 16, BF16),
        small("scores", _of, partial(torch.baddbmm, **_SCALED), (3, 1, 9), (3, 7, 16), (3, 16, 9)),
        any_shape("weighted values", _weighted_values, upto(8), upto(300), upto(300), about(64), BF16),
        *(by_row(f"weighted values in {x}", _weighted_values, 3, 40, 600, 64, x) for x in (F32, BF16)),
        by_row("matrices", _of, torch.bmm, (5, 3, 70), (5, 70, 6), rows=Axis((0, 0), 0)),
    ],
    "matmul": [
        small("by rank: weight on the left", _of, torch.matmul, (6, 20), (3, 20, 5)),
        small("by rank: einsum", _of, _einsum("bthd,hdf->bft"), (2, 3, 4, 5), (4, 5, 6)),
        any_shape("last tokens", _of, _last_token, (upto(9, 2), 5, 64), (64, 24), dtype=BF16),
        by_row("by rank: last tokens", _of, _last_token, (6, 5, 600), (600, 40), dtype=BF16, rows=_ROWS),
        by_row("by rank: one for all", _of, torch.matmul, (6, 5, 600), (1, 600, 40), dtype=BF16, rows=_ROWS),
        by_row("by rank: einsum", _of, _einsum("btd,fd->btf"), (6, 5, 600), (40, 600), rows=_ROWS),
        by_row("by rank: inner", _of, torch.inner, (6, 600), (600,), rows=_ROWS),
        by_row("in order: multi_dot", _of, _chained, (30, 20), (20, 20), (20, 9), rows=_ROWS),
    ],
    "rnn": [
        small("lstm", _recurrent, torch.lstm, 4, 3),
        by_row("lstm", _recurrent, torch.lstm, 4, 7),
        by_row("gru", _recurrent, torch.gru, 3, 7),
    ],
}  # fmt: skip


def _trained(draw: Draw, *shape: int, dtype: torch.dtype = F32) -> Call:
    """A linear layer with the gradients of its input and its weight. The last two sizes are its widths."""
    leaves = (draw.between(-2, 2, *each, dtype=dtype) for each in (shape[:-1], shape[:-3:-1], shape[-1:]))
    return backward(functional.linear, *leaves, leaves=2, upstream=draw.upstream(dtype=dtype), with_result=True)


def _sliced(draw: Draw, rows: int, inner: int, columns: int) -> Call:
    """Most rows are of one magnitude. The last few, of many, take chains."""
    weight, bias = (draw.between(-1, 1, *shape, dtype=BF16) for shape in ((columns, inner), (columns,)))
    x = torch.cat([draw.between(-3, 3, rows - 5, inner, dtype=BF16), draw.values(5, inner, dtype=BF16)])
    return forward(functional.linear, x, weight, bias, rows=_ROWS)


def _learning(draw: Draw, op: Callable[..., Any], gates: int) -> Call:
    call = _recurrent(draw, op, gates, 2, 2, 8)
    return backward(lambda *args: call.fn(*args)[0], *call.args, leaves=4, upstream=draw.upstream(), with_result=True)


def _across_tokens(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x.mT, weight, bias)


HARDWARE = {
    "mm": [
        typical("chains: groups apart", _linear, 9, 1100, 24, bias=True),
        small("chains: with gradients", _trained, 70, 72, 40),
        small("chains: float16, odd sizes", _of, torch.mm, (5, 137), (137, 19), dtype=F16),
        small("chains: float64", _linear, 3, 70, 5, F64, bias=True),
        small("chains: special values", _of, torch.mm, (20, 5), (5, 20), special=100),
        small("chains: scaled", _of, partial(torch.addmm, **_SCALED), (7, 1), (7, 150), (150, 9)),
        small("chains: matrix by vector", _of, torch.addmv, (33,), (33, 150), (150,)),
        typical("slices: bfloat16", _sliced, 70, 136, 72),
        small("slices: bfloat16 with gradients", _trained, 20, 72, 40, dtype=BF16),
        small("slices: special values in bfloat16", _of, torch.mm, (20, 70), (70, 20), dtype=BF16, special=900),
        any_shape("linear in float32", _linear, upto(3000), about(1024), about(256)),
        any_shape("linear in bfloat16", _linear, upto(3000), about(1024), about(256), BF16, bias=True),
        by_row("slices: bfloat16", _sliced, 70, 300, 40),
        *(by_row(f"linear in {x}", _linear, 70, 1100, 90, x, bias=True) for x in (F32, BF16)),
        by_row("linear of a transpose", _of, _across_tokens, (5, 70, 3), (9, 70), (9,), dtype=BF16, rows=_ROWS),
        by_row("columns", _of, torch.mm, (50, 600), (600, 40), dtype=BF16, rows=Axis((None, 1), 1)),
        by_row("matrix by vector", _of, torch.mv, (50, 600), (600,), rows=_ROWS),
    ],
    "bmm": [
        small("weighted values", _weighted_values, 2, 20, 300, 16),
        small("scores", _of, partial(torch.baddbmm, **_SCALED), (3, 1, 9), (3, 7, 16), (3, 16, 9), dtype=BF16),
        any_shape("weighted values", _weighted_values, upto(8), upto(300), upto(300), about(64)),
        by_row("weighted values", _weighted_values, 3, 40, 600, 64),
    ],
    "rnn": [
        small("lstm with gradients", _learning, torch.lstm, 4),
        small("gru with gradients", _learning, torch.gru, 3),
        by_row("lstm", _recurrent, torch.lstm, 4, 7),
        by_row("gru", _recurrent, torch.gru, 3, 7),
    ],
}  # fmt: skip
