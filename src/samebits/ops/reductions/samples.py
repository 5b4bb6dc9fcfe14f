"""Samples of sums, moments, products and scans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, forward
from samebits.ops._core.draws import BF16, F16, F64, Draw
from samebits.ops._core.samples import Sample, any_shape, by_row, small, typical, upto

_Op = Callable[..., Any]


def _over(draw: Draw, /, op: _Op, dims: Any, *shape: int, **kind: Any) -> Call:
    return forward(lambda x: op(x, dim=dims), draw.values(*shape, **kind))


def _sliced(draw: Draw, op: _Op) -> Call:
    return forward(lambda x: op(x[:, 1:, ::2], dim=2), draw.values(3, 6, 90))


def _rows(draw: Draw, /, op: _Op, *shape: int, fill: float | None = 0, scans: bool = False, **kind: Any) -> Call:
    """Along the second dimension, whose padding holds `fill`."""
    padded = None if fill is None else Axis((1,), 1 if scans else None, fill)
    return forward(lambda x: op(x, dim=1), draw.values(*shape, **kind), rows=Axis((0,), 0), padded=padded)


def _norm(order: float) -> _Op:
    return lambda x, dim: torch.linalg.vector_norm(x, order, dim)


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return torch.logcumsumexp(x * 8, dim)


BATCHES: dict[str, list[Sample]] = {
    "sum": [
        typical("fixed_point: rows", _over, torch.sum, -1, 20, 200, special=2000),
        small("fixed_point: columns bf16", _over, torch.sum, 1, 2, 40, 24, dtype=BF16, special=3000),
        small("fixed_point: a few columns in parts f64", _over, torch.sum, 0, 700, 17, dtype=F64, special=30_000),
        small("fixed_point: everything in parts", _over, torch.sum, None, 170_000),
        small("fixed_point: a slice", _sliced, torch.sum),
        any_shape("rows", _over, torch.sum, -1, upto(9), upto(20_000)),
        any_shape("tokens", _over, torch.sum, 1, upto(9), upto(2000), 32),
        by_row("rows", _rows, torch.sum, 6, 700),
        by_row("pooled tokens bf16", _rows, torch.sum, 6, 37, 48, dtype=BF16),
        by_row("long rows f64", _rows, torch.sum, 4, 40_000, dtype=F64),
    ],
    "nansum": [
        small("fixed_point: rows", _over, torch.nansum, 1, 20, 30, special=200),
        by_row("rows", _rows, torch.nansum, 6, 300, fill=torch.nan),
    ],
    "mean": [
        small("fixed_point: planes f16", _over, torch.mean, (2, 3), 2, 3, 7, 7, dtype=F16),
        by_row("rows", _rows, torch.mean, 6, 2048, fill=None),
    ],
    "var": [
        small("fixed_point: rows", _over, torch.var, 1, 9, 150, special=2000),
        small("fixed_point: with means bf16", _over, torch.var_mean, 1, 9, 24, dtype=BF16),
        small("fixed_point: columns near one", _over, torch.std, 0, 12, 20, near_one=True),
        small("fixed_point: rows f64", _over, torch.std_mean, 1, 3, 50, dtype=F64),
        by_row("rows", _rows, torch.var_mean, 6, 700, fill=None),
    ],
    "vector_norm": [
        small("fixed_point: euclidean", _over, _norm(2), 1, 9, 150, special=2000),
        small("fixed_point: manhattan", _over, _norm(1), 1, 9, 20, special=300),
        by_row("euclidean", _rows, _norm(2), 6, 700),
        by_row("cubic", _rows, _norm(3), 6, 70),
    ],
    "cumsum": [
        typical("exact: in tiles", _over, torch.cumsum, 1, 2, 2100, special=20_000),
        small("exact: columns f64", _over, torch.cumsum, 0, 30, 5, dtype=F64, special=300),
        any_shape("rows", _over, torch.cumsum, 1, upto(9), upto(5000)),
        by_row("rows", _rows, torch.cumsum, 6, 900, scans=True),
    ],
    "prod": [
        typical("in_order: rows", _over, torch.prod, 1, 5, 20, near_one=True, special=200),
        any_shape("rows", _over, torch.prod, 1, upto(9), upto(200), near_one=True),
        by_row("rows", _rows, torch.prod, 6, 300, fill=1, near_one=True),
    ],
    "cumprod": [
        small("in_order: columns", _over, torch.cumprod, 1, 2, 20, 3, near_one=True),
        by_row("rows", _rows, torch.cumprod, 6, 300, fill=1, scans=True, near_one=True),
    ],
    "logcumsumexp": [
        small("in_order: rows", _over, _logcumsumexp, 1, 9, 15, special=100),
        by_row("rows", _rows, _logcumsumexp, 6, 300, fill=-torch.inf, scans=True),
    ],
}

HARDWARE: dict[str, list[Sample]] = {
    "sum": [small("fixed_point: columns", _over, torch.sum, 0, 40, 24)],
    "nansum": [small("fixed_point: rows", _over, torch.nansum, 1, 4, 30, special=200)],
    "mean": [small("fixed_point: rows", _over, torch.mean, 1, 4, 30)],
    "var": [small("fixed_point: rows", _over, torch.var_mean, 1, 4, 30)],
    "vector_norm": [small("fixed_point: euclidean", _over, _norm(2), 1, 4, 30)],
    "trace": [small("fixed_point: matrix", _over, lambda x, dim: x.trace(), None, 9, 12)],
    "amax": [small("signed: rows", _over, torch.aminmax, 1, 9, 5, special=100)],
    "cumsum": [
        small("exact: rows", _over, torch.cumsum, 1, 3, 30, special=300),
        by_row("rows", _rows, torch.cumsum, 6, 90, scans=True),
    ],
    "prod": [small("in_order: rows", _over, torch.prod, 1, 5, 12, near_one=True)],
    "cumprod": [small("in_order: rows", _over, torch.cumprod, 1, 5, 12, near_one=True)],
    "logcumsumexp": [
        typical("in_order: rows", _over, _logcumsumexp, 1, 9, 15, special=100),
        any_shape("rows", _over, _logcumsumexp, 1, upto(9), upto(200)),
        by_row("rows", _rows, _logcumsumexp, 6, 30, fill=-torch.inf, scans=True),
    ],
}
