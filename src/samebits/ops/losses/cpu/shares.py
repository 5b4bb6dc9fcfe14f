"""`reference.shares`, each function in one launch."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.losses.reference import shares as reference

_peaks_and_sums = CpuKernel(__file__, "peaks_and_sums")
_gradient = CpuKernel(__file__, "gradient")
_ELEMENTS = 1 << 13


@cpu_kernel_for(reference.peaks_and_sums)
def peaks_and_sums(peaks: Tensor, sums: Tensor, x: Tensor) -> None:
    height = blocks(_ELEMENTS, x.size(1))
    _peaks_and_sums(blocks(x.size(0), height), peaks, sums, x, *x.shape, x.stride(0), height)


@cpu_kernel_for(reference.gradient)
def gradient(out: Tensor, x: Tensor, columns: Tensor, counted: Tensor, factors: Tensor) -> None:
    height = blocks(_ELEMENTS, x.size(1))
    sizes = *x.shape, out.stride(0), x.stride(0), height
    _gradient(blocks(x.size(0), height), out, x, columns, counted, factors, *sizes)
