"""Samples of scatters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Call, backward, bytes_of, forward
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from samebits.ops._core.samples import Sample, about, any_shape, full_size, probed, racing, small, timed, typical, upto
from samebits.ops.indexing.samples.lookups import lookup, select


def _updating(op: Callable[..., Tensor], out: Tensor, *args: Any, **options: Any) -> Call:
    return forward(lambda out, *args: op(out.clone(), *args, **options), out, *args)


def _add(draw: Draw, /, terms: int, size: int, width: int, outer: Any = (), alpha: Any = 1, **kind: Any) -> Call:
    out, src = (draw.values(*outer, rows, width, **kind) for rows in (size, terms))
    index = draw.index(terms, size=size, dtype=torch.int32)
    return _updating(Tensor.index_add_, out, len(outer), index, src, alpha=alpha)


def _negative_zeros(draw: Draw, terms: int, size: int) -> Call:
    src = draw.values(terms)
    src = torch.where(src.abs() > 2, src.sign(), src.abs() * 0 * torch.where(src > 1, 1, -1))
    return _updating(Tensor.index_add_, -src.new_zeros(size), 0, draw.index(terms, size=size, skewed=False), src)


def _subnormals(draw: Draw, terms: int) -> Call:
    src = (draw.values(terms).double() * 2.0**-135).float().to(F64 if draw.wide else F32)
    return _updating(Tensor.index_add_, src.new_zeros(7), 0, draw.index(terms, size=7), src)


def _transposed(draw: Draw) -> Call:
    return _updating(Tensor.index_add_, draw.values(20, 9).T, 0, draw.index(1800, size=9)[::2], draw.values(20, 900).T)


def _reduce(draw: Draw, /, how: str, terms: int, size: int, include_self: bool = True, **kind: Any) -> Call:
    out, src = (draw.values(rows, 6, near_one=how == "prod", **kind) for rows in (size, terms))
    return _updating(Tensor.index_reduce_, out, 0, draw.index(terms, size=size), src, how, include_self=include_self)


def _add_elements(draw: Draw, shape: tuple[int, int, int], size: int, width: int = 0) -> Call:
    outer, terms, width = shape[0], shape[1], width or shape[2]
    index, out = draw.index(*shape, size=size).expand(outer, terms, width), draw.values(outer + 1, size, width + 1)
    return _updating(Tensor.scatter_add_, out, 1, index, draw.values(outer, terms + 2, width))


def _without_self(draw: Draw) -> Call:
    index = draw.index(900, size=8) * 2
    return _updating(Tensor.scatter_reduce_, draw.values(16), 0, index, draw.values(900), "sum", include_self=False)


def _scatter(draw: Draw, shape: Sequence[int], size: int, dtype: torch.dtype = F32, op: Any = Tensor.scatter_) -> Call:
    out = draw.values(shape[0], size, shape[2], dtype=dtype)
    return _updating(op, out, 1, draw.index(*shape, size=size), draw.values(*shape, dtype=dtype))


def _copy(draw: Draw) -> Call:
    return _updating(Tensor.index_copy_, draw.values(2, 30, 33), 1, draw.index(100, size=30), draw.values(2, 100, 33))


def _two_indices(draw: Draw, accumulate: bool, rows: int = 30, columns: int = 20, width: int = 5) -> Call:
    at = [draw.index(rows, 1, size=8) - 4, None, draw.index(columns, size=6) - 3]
    out, src = draw.values(4, width, 3), draw.values(rows, columns, width)
    return _updating(torch.ops.aten.index_put_, out, at, src, accumulate)


def _fill(draw: Draw) -> Call:
    out, at = draw.values(4, 9, 3), [None, draw.index(5, 2, size=12) - 6]
    return _updating(torch.ops.aten.index_put_, out, at, torch.tensor(-2.5, dtype=out.dtype))


def _put(draw: Draw) -> Call:
    return _updating(Tensor.put_, draw.values(7, 9).T, draw.index(17000, size=126) - 63, draw.values(17000), True)


def _rows(
    draw: Draw, /, op: str, terms: int, size: int, *width: int, skewed: bool = False, spread: int = 0, **options: Any
) -> Call:
    """Into a new tensor of zeros. With a `spread` it has ones, and terms are near 1 so that products stay in range."""
    terms, shape, method = draw.scaled(terms), (draw.scaled(size), *width), getattr(Tensor, f"{op}_")
    index = draw.index(terms, size=shape[0], skewed=skewed)
    src = draw.values(terms, *width, dtype=options.pop("dtype", F32))

    def call(src: Tensor, index: Tensor) -> Any:
        where = [index] if op == "put" else [(index,)] if op == "index_put" else [0, index]
        return method(src.new_ones(shape) if spread else src.new_zeros(shape), *where, src, **options)

    # Only the term that wins a place has to be read.
    least = bytes_of(index) + 2 * bytes_of(src[: shape[0]]) if op in ("scatter", "index_copy") else None
    index = index[:, None].expand_as(src) if op.startswith("scatter") and width else index
    return forward(call, src / spread + 1 if spread else src, index, least_bytes=least)


def _along_rows(draw: Draw) -> Call:
    rows = draw.scaled(4096)
    index, src = draw.index(rows, 4096, size=512, skewed=False), draw.values(rows, 4096)
    return forward(lambda src, index: src.new_zeros(rows, 512).scatter_add_(1, index, src), src, index)


def _gather_along_rows(draw: Draw) -> Call:
    return backward(lambda x, index: x.gather(1, index), draw.values(64, 99), draw.index(64, 2**14, size=99))


def _to_dense(draw: Draw, entries: int, side: int, skewed: bool) -> Call:
    entries, side = draw.scaled(entries), draw.scaled(side)
    where = draw.index(2, entries, size=side, skewed=skewed)
    matrix = torch.sparse_coo_tensor(where, draw.values(entries), (side, side), check_invariants=False)
    return forward(Tensor.to_dense, matrix)


def _message_passing(draw: Draw) -> Call:
    edges, nodes = draw.scaled(2_000_000), draw.scaled(100_000)
    receivers, senders = (draw.index(edges, size=nodes, skewed=skewed) for skewed in (True, False))
    features = draw.values(nodes, 128)

    def loss(x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, receivers, x[senders].relu()).square().sum()

    # Fully fused, each pass reads the edges and the features, and writes one array of that size.
    least = 2 * bytes_of(receivers, senders, features, features)
    return backward(loss, features, upstream=None, compiled=True, least_bytes=least)


def _unique_writes(draw: Draw) -> Call:
    def write(x: Tensor) -> object:
        rows = x[:, 0].abs().long()
        return x.masked_scatter(x > 0, -x), x.masked_fill(x > 0, 1), x.index_fill(0, rows, 2), F.one_hot(rows)

    return forward(write, draw.values(draw.scaled(2048), 515))


_EDGES, _SHAPE = (2_000_000, 100_000), (upto(5), upto(1500), about(3))
_REDUCTIONS = "prod", "mean", "amax", "amin"

SAMPLES: dict[str, list[Sample]] = {
    "index_add": [
        small("segment: rows", _add, 3000, 21, 24),
        small("small: rows, many", _add, 4200, 130, 16),
        typical("segment: many tiles to sort", _add, 33_000, 600, 1, dtype=F64),
        typical("segment: rows bf16", _add, 2000, 9, 300, dtype=BF16),
        small("segment: rows f16 special", _add, 700, 30, 17, dtype=F16, special=300),
        typical("segment: rows f64 alpha", _add, 2000, 9, 3, dtype=F64, alpha=0.3),
        small("segment: rows complex alpha", _add, 900, 5, 16, dtype=C64, alpha=0.5 - 3j),
        small("segment: rows int8", _add, 900, 5, 2, dtype=torch.int8, alpha=2),
        small("segment: rows batched", _add, 1700, 7, 18, outer=[2]),
        small("segment: negative zeros in segments", _negative_zeros, 400, 20),
        small("segment: subnormals in segments", _subnormals, 900),
        small("segment: transposed", _transposed),
        small("small: rows bool", _add, 60, 40, 2, dtype=torch.bool),
        small("small: small", _add, 1900, 120, 5),
        typical("small: small bf16 alpha", _add, 90, 19, 130, outer=[2], dtype=BF16, alpha=-1.5),
        small("small: small special", _add, 80, 50, 16, special=24),
        small("fixed_point: bins", _add, 3400, 300, 5),
        small("fixed_point: bins special", _add, 17000, 4000, 1, special=40),
        typical("fixed_point: bins bf16 alpha", _add, 6000, 9, 1, outer=[3], dtype=BF16, alpha=0.3),
        small("fixed_point: negative zeros in bins", _negative_zeros, 17000, 4000),
        small("fixed_point: subnormals in bins", _subnormals, 17000),
        typical("integer: integers", _add, 900, 11, 3, dtype=torch.int64),
        any_shape("rows", _add, upto(6000), upto(400), about(24)),
        any_shape("scalars", _add, upto(40_000), upto(400), about(1)),
        any_shape("integers", _add, upto(900), upto(400), about(3), dtype=torch.int64),
        any_shape("many tiles to sort", _add, upto(40_000, 33_000), upto(1000, 512), 2, dtype=F64),
        racing("segment: wide", _rows, "index_add", 300_001, 5003, 64, skewed=True),
        racing("fixed_point: narrow", _rows, "index_add", 1_000_003, 5003, 3, skewed=True),
        racing("small: few", _rows, "index_add", 10_001, 2003, 16, skewed=True),
        full_size("segment: of index_select", lookup, select, 2**18, 999, 32),
        full_size("fixed_point: of to_dense", _to_dense, 2**20, 99, skewed=True),
        timed("index_add 2Mx128->100k", _rows, "index_add", *_EDGES, 128),
        timed("index_add 2Mx128->100k bf16", _rows, "index_add", *_EDGES, 128, dtype=BF16),
        timed("index_add 2Mx128->100k zipf", _rows, "index_add", *_EDGES, 128, skewed=True),
        timed("index_add 2Mx8->100k", _rows, "index_add", *_EDGES, 8),
        timed("index_add 10kx16->2.7k (small)", _rows, "index_add", 10_556, 2708, 16),
        timed("index_add moe 64kx4096->8k bf16", _rows, "index_add", 65_536, 8192, 4096, dtype=BF16),
        timed("coo to_dense uncoalesced", _to_dense, 2**22, 512, skewed=False),
    ],
    "scatter_add": [
        small("fixed_point: elements in bins", _add_elements, (3, 2000, 3), 50),
        small("small: elements sorted", _add_elements, (2, 120, 17), 3),
        small("small: elements small", _add_elements, (2, 9, 3), 5),
        small("segment: elements far apart", _add_elements, (3, 700, 1), 40000),
        small("segment: batched rows", _add_elements, (3, 900, 1), 4, width=20),
        any_shape("elements", _scatter, _SHAPE, upto(60), op=Tensor.scatter_add_),
        probed("scalars", _rows, "scatter_add", 2**20, 61),
        full_size("fixed_point: of gather", _gather_along_rows),
        timed("scatter_add expanded 2Mx128->100k", _rows, "scatter_add", *_EDGES, 128),
        timed("scatter_add 1d 16M->1M", _rows, "scatter_add", 2**24, 2**20),
        timed("scatter_add 1d 16M->1M zipf", _rows, "scatter_add", 2**24, 2**20, skewed=True),
        timed("scatter_add 1d 4M->1", _rows, "scatter_add", 2**22, 1),
        timed("scatter_add 4096x4096 dim1", _along_rows),
    ],
    "scatter_reduce": [
        small("segment: sum without self", _without_self),
        any_shape("amax", _scatter, _SHAPE, upto(60), op=partial(Tensor.scatter_reduce_, reduce="amax")),
        racing("segment: mean", _rows, "scatter_reduce", 200_000, 999, 32, skewed=True, spread=1000, reduce="mean"),
        racing("segment: prod", _rows, "scatter_reduce", 200_000, 999, 32, skewed=True, spread=1000, reduce="prod"),
        timed("scatter_reduce mean", _rows, "scatter_reduce", 500_000, 50_000, 64, spread=10, reduce="mean"),
        timed("scatter_reduce prod", _rows, "scatter_reduce", 500_000, 50_000, 64, spread=10, reduce="prod"),
    ],
    "index_reduce": [
        typical("segment: mean rows", _reduce, "mean", 1800, 6),
        typical("small: amax small", _reduce, "amax", 70, 40, False, special=60),
        *(small(f"segment: {how} rows", _reduce, how, 1800, 6) for how in ("prod", "amax", "amin")),
        *(small(f"small: {how} small", _reduce, how, 70, 40, False, special=60) for how in ("prod", "mean", "amin")),
        *(small(f"small: {how} int", _reduce, how, 40, 20, dtype=torch.int32) for how in _REDUCTIONS),
        probed("mean", _rows, "index_reduce", 2**16, 61, 16, reduce="mean"),
        timed("index_reduce mean", _rows, "index_reduce", 500_000, 50_000, 64, reduce="mean"),
    ],
    "index_put": [
        typical("segment: two indices apart", _two_indices, True),
        small("last_write: two indices apart, last", _two_indices, False),
        small("fill: one value at many places", _fill),
        any_shape("sum", _two_indices, True, upto(30), upto(30), about(5)),
        probed("sum", _rows, "index_put", 2**16, 61, 16, accumulate=True),
        probed("last", _rows, "index_put", 2**16, 61, 16),
        timed("index_put accumulate zipf 1Mx64", _rows, "index_put", 10**6, 50_000, 64, skewed=True, accumulate=True),
        timed("compiled message passing zipf bwd", _message_passing),
    ],
    "put": [
        small("fixed_point: put", _put),
        racing("fixed_point: sum", _rows, "put", 2**20, 5003, skewed=True, accumulate=True),
        probed("last", _rows, "put", 2**20, 61),
        timed("put accumulate 4M", _rows, "put", 2**22, 2**16, accumulate=True),
    ],
    "scatter": [
        typical("last_write: last element", _scatter, (3, 700, 2), 40),
        small("small: last element complex", _scatter, (1, 90, 1), 40, torch.complex128),
        typical("segment: last element far apart", _scatter, (2, 40, 1), 600_000, F16),
        any_shape("elements", _scatter, _SHAPE, upto(60)),
        racing("last_write: scalars", _rows, "scatter", 2**21, 5003, skewed=True),
        timed("scatter duplicates 4M", _rows, "scatter", 2**22, 2**16),
    ],
    "index_copy": [
        small("small: last row", _copy),
        probed("rows", _rows, "index_copy", 2**16, 61, 16),
        timed("index_copy duplicates 500kx64", _rows, "index_copy", 500_000, 50_000, 64),
    ],
    "unique_index_write": [probed("masks and fills", _unique_writes)],
}
