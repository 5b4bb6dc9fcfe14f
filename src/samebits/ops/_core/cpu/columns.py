"""The sum of each column in one pass. The bits are those of the reference, which settles the few columns in doubt."""

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference import columns as reference
from samebits.ops._core.reference.exact import FORMATS
from samebits.ops._core.sizes import blocks
from samebits.runtime.building import BuildError

# Columns for each program.
_SPAN = 1 << 15
_add_columns = CpuKernel(__file__, "add_columns", ["SPAN", "BITS", "FRACTION"])


def column_sum(out: Tensor, rows: Tensor, divisor: int, first: Tensor | None = None) -> None:
    """As `reference.column_sum`. `first` may be `out`, and stands for row 0, which is then scratch."""
    terms, width = rows.shape
    head = rows[0] if first is None else first
    # PyTorch's own addition is quicker at a pair of any other dtype.
    suits = terms > 2 or (terms == 2 and rows.dtype == torch.float32)
    if suits and rows.stride(1) == out.stride(0) == head.stride(0) == 1 and rows.stride(0) >= width:
        try:
            return _in_one_pass(out, head, rows, divisor)
        except BuildError:
            # Only a few times slower, and so not worth a warning.
            pass
    if first is not None:
        rows[0].copy_(first)
    return reference.column_sum(out, rows, divisor)


def _in_one_pass(out: Tensor, head: Tensor, rows: Tensor, divisor: int) -> None:
    (terms, width), dtype = rows.shape, rows.dtype
    assert (out.dtype, out.shape) == (head.dtype, head.shape) == (dtype, (width,))
    bound = reference.grid_room(terms, divisor) if dtype == torch.float64 else reference.exact_spread(dtype, terms)
    # From NumPy, since PyTorch may fill new memory and the recorder would hash it. Hardly any is ever touched.
    found, doubtful = np.zeros(1, np.int64), np.empty(width, np.int64)
    sizes = found.ctypes.data, doubtful.ctypes.data, rows.stride(0), terms, width, divisor, bound
    _add_columns(blocks(width, _SPAN), out, head, rows, *sizes, _SPAN, dtype.itemsize * 8, FORMATS[dtype].fraction)
    if found[0]:
        reference.settle(out, rows, torch.from_numpy(np.sort(doubtful[: found[0]])), divisor)
