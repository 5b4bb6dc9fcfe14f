"""One kernel for every formula. A variant depends on the formula, the dtypes and how each operand is laid out."""

from __future__ import annotations

import hashlib
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.elementary.terms import Formula, trace
from samebits.ops._core.kernels.arithmetic import aligned, as_index, store_rounded, widen
from samebits.ops._core.kernels.elementary import defined, statements
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops._core.reference import elementwise as reference
from samebits.ops._core.reference.elementwise import MOST_DIMS, MOST_INPUTS, MOST_RESULTS, Operand, Walk

_WARPS = 4
# An operand is a number, one element, contiguous in the order of the walk, or has a fastest stride of 1, 0 or any.
_NUMBER, _ONE, _FLAT, _ROWS, _COLUMN, _STRIDED = range(6)
NUMBER, ONE, FLAT, ROWS, COLUMN = map(tl.constexpr, range(5))


@triton.jit
def _offsets(place: tl.tuple, steps: tl.tuple, LAYOUT: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """`place` is the element's number, and then its coordinates."""
    if LAYOUT == FLAT:
        offsets = place[0]
    else:
        offsets = place[2].to(tl.int64) * steps[1] + place[3].to(tl.int64) * steps[2] + place[4].to(tl.int64) * steps[3]
        if LAYOUT == ROWS:
            offsets = aligned(offsets, VECTOR) + place[1]
        elif LAYOUT != COLUMN:
            offsets += place[1].to(tl.int64) * steps[0]
    return offsets


@triton.jit
def _read(
    x: tl.tensor,
    steps: tl.tuple,
    place: tl.tuple,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """A number's bits stand in for its first stride."""
    if LAYOUT == NUMBER:
        value = steps[0].to(tl.int64).to(tl.float64, bitcast=True)
    elif LAYOUT == ONE:
        value = widen(tl.load(x))
    else:
        value = widen(tl.load(x + _offsets(place, steps, LAYOUT, VECTOR), inside))
    return tl.broadcast(value.to(tl.float64 if WIDE else tl.float32), inside)[0]


@triton.jit
def _write(
    out: tl.tensor,
    value: tl.tensor,
    steps: tl.tuple,
    place: tl.tuple,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    if LAYOUT != NUMBER:
        if out.dtype.element_ty != tl.float64:
            value = value.to(tl.float32)
        store_rounded(out + _offsets(place, steps, LAYOUT, VECTOR), value, inside)


@triton.jit
def _place(
    count: tl.tensor, sizes: tl.tuple, HUGE: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    at = as_index(tl.program_id(0), HUGE) * BLOCK + tl.arange(0, BLOCK)
    width, height, depth = aligned(as_index(sizes[0], HUGE), VECTOR), as_index(sizes[1], HUGE), as_index(sizes[2], HUGE)
    row = at // width
    plane = row // height
    return (at, at % width, row % height, plane % depth, plane // depth), at < aligned(as_index(count, HUGE), VECTOR)


def _entry() -> Any:
    """It names 11 operands and 44 strides, so its text is generated."""
    names = [*(f"out{at}" for at in range(MOST_RESULTS)), *(f"x{at}" for at in range(MOST_INPUTS))]
    steps = [[f"{name}_{dim}" for dim in range(MOST_DIMS)] for name in names]
    sizes = [f"{name}: tl.int64" for name in ("count", "width", "height", "depth", *(x for row in steps for x in row))]
    constants = [f"{name}: tl.constexpr" for name in ("FORMULA", "LAYOUTS", "WIDE", "HUGE", "VECTOR", "BLOCK")]
    shared = [f"({', '.join(row)}), place, inside, LAYOUTS >> {3 * at} & 7, VECTOR" for at, row in enumerate(steps)]
    reads = [f"_read({names[at]}, {shared[at]}, WIDE)" for at in range(MOST_RESULTS, len(names))]
    lines = [
        f"def _elementwise({', '.join([*names, *sizes, *constants])}):",
        "    place, inside = _place(count, (width, height, depth), HUGE, VECTOR, BLOCK)",
        f"    results = FORMULA({', '.join(reads)})",
        *(f"    _write({names[at]}, results[{at}], {shared[at]})" for at in range(MOST_RESULTS)),
    ]
    return defined("_elementwise", lines, __name__=__name__, _place=_place, _read=_read, _write=_write)


_elementwise = Kernel(_entry())


@cache
def _device_function(formula: Formula, wide: bool) -> Any:
    """With as many inputs and results as the kernel has. Triton tells functions apart by their names."""
    _, inputs, results = trace(formula, wide)
    parameters = (f"t{at}" if at < inputs else f"_{at}" for at in range(MOST_INPUTS))
    body = [*statements(formula, wide), f"return {', '.join(f't{at}' for at in (results * 3)[:MOST_RESULTS])}"]
    name = f"formula_{hashlib.sha256(repr(body).encode()).hexdigest()[:16]}"
    return triton.jit(defined(name, [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]))


def _layout(strides: list[int], packed: list[int]) -> int:
    if strides == packed:
        return _FLAT
    if not any(strides):
        return _ONE
    return _ROWS if strides[0] == 1 else _COLUMN if strides[0] == 0 else _STRIDED


@kernel_for(reference.run)
def run(formula: Formula, wide: bool, outputs: list[Tensor], inputs: list[Operand], walk: Walk) -> None:
    slots = *outputs, *[0.0] * (MOST_RESULTS - len(outputs)), *inputs, *[0.0] * (MOST_INPUTS - len(inputs))
    missing, strides, packed = MOST_DIMS - len(walk.sizes), iter(walk.strides), walk.packed()
    # A thread takes 16 bytes of the result at a time, if those always lie in one row.
    vector = 8 if outputs[0].element_size() == 2 and not wide else 4
    block = 32 * _WARPS * (4 if wide else 8)
    layouts, multiples, steps = 0, walk.sizes[0], []
    for at, x in enumerate(slots):
        if isinstance(x, float):
            steps += [float_bits(x), *[0] * (MOST_DIMS - 1)]
            continue
        layout = _layout(own := next(strides), packed)
        layouts |= layout << 3 * at
        steps += [*own, *[0] * missing]
        for stride in own[1:] if layout == _ROWS else ():
            multiples |= stride
    _elementwise(
        blocks(walk.elements, block), _WARPS, *(None if isinstance(x, float) else x for x in slots),
        walk.elements, *(*walk.sizes, 1, 1)[:3], *steps,
        _device_function(formula, wide), layouts, wide, walk.elements > 2**31 - 2 * block,
        1 if multiples % vector else vector, block,
    )  # fmt: skip
