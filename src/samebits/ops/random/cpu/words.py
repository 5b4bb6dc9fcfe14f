"""Launches the kernels that draw words."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.random.reference import words as reference
from samebits.ops.random.reference.philox import Key

_BLOCK = 16384
_fill = CpuKernel(__file__, "fill", ["BLOCK", "LIST_LENGTH"])
_drop = CpuKernel(__file__, "drop", ["BLOCK"])


@cpu_kernel_for(reference.fill)
def fill(out: Tensor, key: Key, first: int) -> None:
    rows, width = out.shape
    _fill(rows * blocks(width, _BLOCK), out, width, *key, first, _BLOCK, reference.LIST_LENGTH)


@cpu_kernel_for(reference.drop)
def drop(out: Tensor | None, kept: Tensor, x: Tensor | None, key: Key, threshold: int, scale: float) -> None:
    count = kept.numel()
    _drop(blocks(count, _BLOCK), kept, out, x, count, *key, threshold, float_bits(scale), _BLOCK)
