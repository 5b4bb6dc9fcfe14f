"""`reference.softmax` in one launch. Another dimension than the last is moved there first."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.norms.reference import softmax as reference
from samebits.ops.reductions.rows import around

_softmax = CpuKernel(__file__, "softmax", ("LOG",))
_ELEMENTS = 1 << 13


@cpu_kernel_for(reference.softmax)
def softmax(out: Tensor, x: Tensor, dim: int, log: bool) -> None:
    rows = around(x, dim)
    (outer, inner, width), moves = rows.shape, not rows.is_contiguous()
    results, height = out.new_empty(rows.shape) if moves else out, blocks(_ELEMENTS, width)
    _softmax(blocks(outer * inner, height), results, rows.contiguous(), outer * inner, width, height, log)
    if moves:
        around(out, dim).copy_(results)
