"""`reference.totals.reduce` in one launch. A few long rows are cut into parts for the threads, and take three."""

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.reductions.reference import totals as reference
from samebits.ops.reductions.reference.totals import Finish, Term

_reduce = CpuKernel(__file__, "reduce", ("TERM", "PRECISE", "ACROSS"))

# No choice here moves a bit. A program's elements stay in the cache between its two walks.
_MOST_ROWS, _ELEMENTS, _AMPLE_PROGRAMS, _WHOLE = 256, 1 << 14, 64, 3


@cpu_kernel_for(reference.reduce)
def reduce(out: Tensor, means: Tensor | None, rows: Tensor, term: Term, finish: Finish) -> None:
    (outer, inner, terms), (_, inner_step, step) = rows.shape, rows.stride()
    across = inner >= 8 and (
        terms < (8 if term == "deviation" or finish.root else 17) or (inner_step == 1 and step != 1)
    )
    height = _MOST_ROWS if across else min(blocks(_ELEMENTS, terms), _MOST_ROWS)
    programs = outer * blocks(inner, height)
    numbers = *rows.shape, *rows.stride(), finish.divisor, float_bits(finish.correction), int(finish.root), height
    constants = term, out.dtype == torch.float64, across
    length = max(blocks(16 * _ELEMENTS, min(height, inner)), blocks(terms, blocks(_AMPLE_PROGRAMS, programs)))
    if terms <= length:
        _reduce(programs, out, means, rows, rows.new_empty(0, dtype=torch.int64), *numbers, terms, _WHOLE, *constants)
        return
    parts = blocks(terms, length)
    work = rows.new_empty(6 * parts * outer * inner, dtype=torch.int64)
    for stage, size in enumerate((programs * parts, programs * parts, programs)):
        _reduce(size, out, means, rows, work, *numbers, length, stage, *constants)
