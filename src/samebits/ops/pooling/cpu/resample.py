"""Launches one axis of a resizing."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks
from samebits.ops.pooling.reference import resample as reference
from samebits.ops.pooling.reference.windows import Axis, Kind
from samebits.runtime.plans.sizes import needs_python

_resample = CpuKernel(__file__, "resample")
_PROGRAM_ELEMENTS = 1 << 14


@cpu_kernel_for(reference.resize)
def resize(out: Tensor, x: Tensor, kind: Kind, axis: Axis) -> None:
    needs_python("a stored table of weights")
    resample(out, x, *reference.table(kind, axis, accumulator(x.dtype)))


def resample(out: Tensor, x: Tensor, first: Tensor, count: Tensor, weights: Tensor) -> None:
    outer, outputs, inner = out.shape
    lines, step = outer * outputs, blocks(_PROGRAM_ELEMENTS, inner)
    _resample(
        blocks(lines, step), out, x, first, count, weights, lines, step, x.size(1), outputs, inner, weights.size(1)
    )
