"""Divides a product of slices among programs, and picks the instructions that multiply. Neither moves a bit."""

import ctypes
import sys
from functools import cache

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.cpu import chains
from samebits.ops.matmul.operands import steps_of
from samebits.ops.matmul.reference import slices as reference
from samebits.ops.matmul.reference.slices import SEGMENT
from samebits.runtime.building import BuildError

_slice_rows = CpuKernel(__file__, "slice_rows", ["UNIT"])
_sliced = CpuKernel(__file__, "sliced", ["UNIT"])

# As in the C files: the lines in a strip, the bytes in a step of it, and the most strips in a program.
_STRIP, _STEP_BYTES, _MOST_STRIPS = 32, 2048, 8
# A program's slices should stay in the L2 cache, and a slab's in memory that the allocator uses again.
_PROGRAM_BYTES, _SLAB_BYTES = 800 << 10, 30 << 20
_MOST_ROWS, _ENOUGH_PROGRAMS = 1024, 12
# Linux lets a process use AMX once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_TILES = 158, 0x1023, 18


def units() -> list[str]:
    """Those that this CPU has, best first."""
    has, instructions = torch.cpu.get_capabilities().get, torch.backends.cpu.get_cpu_capability()
    tiles = instructions == "AVX512" and has("amx_int8") and sys.platform == "linux"
    found = {
        "tiles": tiles and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0,
        "bytes": has({"AVX512": "avx512_vnni", "AVX2": "avx_vnni"}.get(instructions, "")),
        "pairs": True,
    }
    return [unit for unit, present in found.items() if present]


@cache
def best_unit(instructions: str) -> str:
    """An old assembler lacks the newer ones."""
    like = [torch.empty(0, dtype=dtype) for dtype in (torch.int8, torch.int32, torch.bfloat16)]
    for unit in units()[:-1]:
        try:
            _slice_rows.variant([*like, 0, 0, 0, 0, unit])
        except BuildError:
            continue
        return unit
    return "pairs"


@cpu_kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    a, b, addend, (_, *strides) = chains.arranged(a, b, addend)
    (rows, inner), columns = a.shape, b.size(1)
    if inner <= SEGMENT:
        return _segment(out.view(rows, columns), a, b, addend, strides, beta, alpha)
    parts = a.new_empty((blocks(inner, SEGMENT), rows, columns), dtype=torch.float32)
    for at, (left, right) in enumerate(zip(a.T.split(SEGMENT), b.split(SEGMENT), strict=True)):
        _segment(parts[at], left.T, right, None, [0, 0], 1, 1)
    return chains.add_parts(
        rows, out, parts, addend, parts.size(0), rows, columns, *strides, float_bits(beta), float_bits(alpha)
    )


def _segment(
    out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, strides: list[int], beta: float, alpha: float
) -> None:
    unit = best_unit(torch.backends.cpu.get_cpu_capability())
    (a, a_row, a_term), (b, b_column, b_term) = steps_of(a), steps_of(b.T)
    columns, inner = b.shape
    strip_bytes = 3 * _STEP_BYTES * blocks(inner, 32 if unit == "pairs" else 64)
    slab = _SLAB_BYTES // strip_bytes * _STRIP
    b_lines = a.new_empty((4, columns), dtype=torch.int32)
    for at, (results, some) in enumerate(zip(out.split(slab), a.split(slab), strict=True)):
        rows, other = some.size(0), addend[at * slab :] if addend is not None and strides[0] else addend
        strips = blocks(rows, _STRIP)
        slices = a.new_empty(strips * strip_bytes, dtype=torch.int8)
        a_lines = a.new_empty((4, strips * _STRIP), dtype=torch.int32)
        _slice_rows(strips, slices, a_lines, some, rows, inner, a_row, a_term, unit)

        down = blocks(rows, _MOST_ROWS)
        fitting = min(_PROGRAM_BYTES // strip_bytes, _MOST_STRIPS, down * columns // (_STRIP * _ENOUGH_PROGRAMS))
        height, width = _STRIP * blocks(strips, down), _STRIP * max(min(fitting, strips), 1)
        _sliced(
            blocks(rows, height) * blocks(columns, width), results, slices, a_lines, b, b_lines, other,
            rows, columns, inner, height, width, b_column, b_term, *strides, float_bits(beta), float_bits(alpha), unit,
        )  # fmt: skip
        chains.multiply(results, some, b.T, other, (0, *strides), beta, alpha, a_lines, b_lines)
