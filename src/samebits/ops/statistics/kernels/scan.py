"""Fixed-tree scan. `reference.scan` states the order, which the size of a tile cannot change.

One launch totals the tiles, the same kernel scans those totals, and a last launch scans within each tile.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import join_four, split_four, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.statistics.reference import scan as reference
from samebits.ops.statistics.reference.scan import Scan, total_type

# A thread holds 2**OWN neighbours, and a tile has 2**SHARED threads.
_OWN, _SHARED = 4, 8
SHARED, THREADS, RUN = tl.constexpr(_SHARED), tl.constexpr(1 << _SHARED), tl.constexpr(1 << _OWN)
_TILE, _WARPS = 1 << (_OWN + _SHARED), 1 << (_SHARED - 5)


@triton.jit
def _join(a: tl.tuple, b: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    if KIND == "product":
        total = (a[0] * b[0],)
    else:
        swap = b[0] > a[0]
        high, low = tl.where(swap, b[0], a[0]), tl.where(swap, a[0], b[0])
        share = tl.exp(tl.where(low == high, 0, low - high))
        total = (high, tl.where(swap, b[1], a[1]) + (1 + tl.where(swap, a[1], b[1])) * share)
    return total


@triton.jit
def _pick(condition: tl.tensor, a: tl.tuple, b: tl.tuple, PARTS: tl.constexpr) -> tl.tuple:
    picked = ()
    for part in tl.static_range(PARTS):
        picked += (tl.where(condition, a[part], b[part]),)
    return picked


@triton.jit
def _load_run(pointer: tl.tensor, first: tl.tensor, count: tl.tensor, WHOLE: tl.constexpr) -> tl.tuple:
    """Each thread's neighbours from `first`. What lies past the end joins no result."""
    run = ()
    for k in tl.static_range(0, RUN, 4 if WHOLE else 1):
        if WHOLE:
            run += split_four(widen(tl.load(pointer + first[:, None] + (k + tl.arange(0, 4)[None, :]))))
        else:
            run += (widen(tl.load(pointer + first + k, first + k < count, other=0)),)
    return run


@triton.jit
def _store_run(pointer: tl.tensor, first: tl.tensor, count: tl.tensor, run: tl.tuple, WHOLE: tl.constexpr) -> None:
    for k in tl.static_range(0, RUN, 4 if WHOLE else 1):
        if WHOLE:
            four = join_four(run[k], run[k + 1], run[k + 2], run[k + 3])
            store_rounded(pointer + first[:, None] + (k + tl.arange(0, 4)[None, :]), four, None)
        else:
            store_rounded(pointer + first + k, run[k], first + k < count)


@triton.jit
def _total(items: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    if COUNT == 1:
        total = items[FIRST]
    else:
        HALF: tl.constexpr = COUNT // 2
        total = _join(_total(items, FIRST, HALF, KIND), _total(items, FIRST + HALF, HALF, KIND), KIND)
    return total


@triton.jit
def _before_each(
    before: tl.tuple, items: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, KIND: tl.constexpr
) -> tl.tuple:
    # The compiler reuses the totals of the way up.
    if COUNT == 1:
        each = (before,)
    else:
        HALF: tl.constexpr = COUNT // 2
        middle = _join(before, _total(items, FIRST, HALF, KIND), KIND)
        each = _before_each(before, items, FIRST, HALF, KIND) + _before_each(middle, items, FIRST + HALF, HALF, KIND)
    return each


@triton.jit
def _value(total: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    value = total[0]
    if KIND == "log_sum":
        # log1p, which Triton's interpreter lacks: the quotient restores what the addition rounded away.
        whole = 1 + total[1]
        value += tl.log(whole) + (total[1] - (whole - 1)) / whole
    return value


@Kernel
def _scan(
    out: tl.tensor, x: tl.tensor, carries: tl.tensor, count: tl.int64,
    KIND: tl.constexpr, REDUCE: tl.constexpr, TOTALS: tl.constexpr,
) -> None:  # fmt: skip
    """`x` holds elements or, with TOTALS, totals whose parts lie `count` apart."""
    PARTS: tl.constexpr = 1 if KIND == "product" else 2
    tile, tiles, thread = tl.program_id(0), tl.num_programs(0), tl.arange(0, THREADS)
    first = (tile.to(tl.int64) * THREADS + thread) * RUN
    whole = tile < count // (THREADS * RUN)  # no mask, so wide loads
    if not TOTALS and whole:  # noqa: SIM108
        values = _load_run(x, first, count, True)
    else:
        values = _load_run(x, first, count, False)
    if TOTALS and PARTS == 2:
        rests = _load_run(x + count, first, count, False)
    items = ()
    for k in tl.static_range(RUN):
        if PARTS == 1:
            items += ((values[k].to(tl.float64) if not TOTALS and x.dtype.element_ty == tl.float32 else values[k],),)
        else:
            items += ((values[k], rests[k] if TOTALS else tl.zeros_like(values[k])),)

    # At each level a thread learns the total of the block beside its own.
    total, beside = _total(items, 0, RUN, KIND), ()
    for level in tl.static_range(SHARED):
        other, on_right = (), (thread >> level) & 1 == 1
        for part in tl.static_range(PARTS):
            other += (tl.gather(total[part], thread ^ (1 << level), 0),)
        beside += (other,)
        total = _join(_pick(on_right, other, total, PARTS), _pick(on_right, total, other, PARTS), KIND)

    if REDUCE:
        for part in tl.static_range(PARTS):
            tl.store(out + part * tiles + tile + thread, total[part], thread == 0)
    else:
        before = ()
        for part in tl.static_range(PARTS):
            if carries is not None:
                before += (tl.load(carries + part * tiles + tile + thread * 0),)
            else:
                before += (tl.full(thread.shape, 1 if PARTS == 1 else 0 if part else float("-inf"), total[0].dtype),)
        for level in tl.static_range(SHARED - 1, -1, -1):
            before = _pick((thread >> level) & 1 == 1, _join(before, beside[level], KIND), before, PARTS)
        each = _before_each(before, items, 0, RUN, KIND)
        for part in tl.static_range(PARTS if TOTALS else 1):
            results = ()
            for k in tl.static_range(RUN):
                results += (each[k][part] if TOTALS else _value(_join(each[k], items[k], KIND), KIND),)
            if not TOTALS and whole:
                _store_run(out, first, count, results, True)
            else:
                _store_run(out + part * count, first, count, results, False)


def _run(x: Tensor, count: int, kind: Scan, of_totals: bool) -> Tensor:
    """Each element's result or, for totals, the total of those before it."""
    tiles, carries = blocks(count, _TILE), None
    if tiles > 1:
        totals = x.new_empty(
            tiles * (1 if kind == "product" else 2), dtype=x.dtype if of_totals else total_type(x.dtype, kind)
        )
        _scan(tiles, _WARPS, totals, x, None, count, kind, True, of_totals)
        carries = _run(totals, tiles, kind, True)
    out = x.new_empty(x.shape)
    _scan(tiles, _WARPS, out, x, carries, count, kind, False, of_totals)
    return out


@kernel_for(reference.scan)
def scan(x: Tensor, kind: Scan) -> Tensor:
    """The running total in the order of `reference.scan.scan`. `x` is not empty."""
    return _run(x, x.size(0), kind, False)
