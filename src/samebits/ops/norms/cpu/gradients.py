"""`reference.gradients`, each function in one launch."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.norms.reference import gradients as reference
from samebits.ops.norms.reference.gradients import CHUNK, PART, Kind

_row_gradient = CpuKernel(__file__, "row_gradient", ("KIND",))
_column_sums = CpuKernel(__file__, "column_sums", ("BY_ROW",))
_plane_sums = CpuKernel(__file__, "plane_sums")
_plane_gradient = CpuKernel(__file__, "plane_gradient", ("CHANNELS_LAST",))
_ELEMENTS = 1 << 14


@cpu_kernel_for(reference.row_gradient)
def row_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor | None, weight: Tensor | None, kind: Kind
) -> None:
    rows, width = x.shape
    height = blocks(_ELEMENTS, width)
    _row_gradient(blocks(rows, height), out, grad, x, mean, scale, weight, rows, width, height, kind)


@cpu_kernel_for(reference.column_sums)
def column_sums(sums: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor, by_row: bool) -> None:
    _column_sums(blocks(x.size(0), CHUNK), sums, grad, x, mean, scale, *x.shape, by_row)


@cpu_kernel_for(reference.plane_sums)
def plane_sums(
    sums: Tensor, weighted: Tensor | None, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor,
    weight: Tensor | None, group: int,
) -> None:  # fmt: skip
    height = blocks(_ELEMENTS, min(x.size(2), PART))
    programs = blocks(sums.numel() // 2, height)
    _plane_sums(programs, sums, weighted, grad, x, mean, scale, weight, *x.shape, group, height)


@cpu_kernel_for(reference.plane_gradient)
def plane_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None,
    averages: Tensor | None, group: int,
) -> None:  # fmt: skip
    samples, channels, places = x.shape
    last = places == 1 and not group
    rows, columns = (samples, channels) if last else (samples * channels, places)
    height = blocks(_ELEMENTS, columns)
    _plane_gradient(
        blocks(rows, height), out, grad, x, mean, scale, weight, averages,
        rows, columns, channels, group, mean.numel(), height, last,
    )  # fmt: skip
