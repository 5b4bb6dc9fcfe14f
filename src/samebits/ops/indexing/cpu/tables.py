"""Launches the sum of a table's gradient."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.chain import every_segment
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import CHUNK
from samebits.ops._core.reference.terms import in_range
from samebits.ops._core.sizes import blocks
from samebits.ops.indexing.reference import tables as reference

_add_rows = CpuKernel(__file__, "add_rows", ["CHUNK"])
_PROGRAM_ELEMENTS = 1 << 15


@cpu_kernel_for(reference.add_rows)
def add_rows(
    out: Tensor, index: Tensor, rows: Tensor, mean: bool, source: Tensor | None, weights: Tensor | None
) -> None:
    size, width = out.shape
    offsets, terms, order, _ = every_segment(index.view(1, -1, 1), size, False)
    assert order is not None
    lines = order if source is None else native(in_range, source, rows.size(0), False).index_select(0, order)
    factors = None if weights is None else weights.index_select(0, order)
    step = blocks(_PROGRAM_ELEMENTS * size, (terms + size) * max(width, 16))
    _add_rows(blocks(size, step), out, rows.contiguous(), offsets, lines, factors, size, step, width, mean, CHUNK)
