"""`reference.log_sums.accumulate` in one launch, with a thread for each column."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.reductions.reference import log_sums as reference

# A thread has a column to itself. One that shared it could read what the other has already overwritten.
_COLUMNS, _WARPS = 64, 1


@Kernel
def _accumulate_shares(
    shares: tl.tensor, leads: tl.tensor, terms: tl.int64, columns: tl.int64, COLUMNS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, rest = at < columns, tl.zeros((COLUMNS,), tl.float64)
    for _ in range(terms):
        share = tl.load(shares + at, live, other=0)
        rest = tl.where(tl.load(leads + at, live, other=0) != 0, (rest + 1) * share, rest + share)
        tl.store(shares + at, rest, live)
        at += columns


@kernel_for(reference.accumulate)
def accumulate(shares: Tensor, leads: Tensor) -> None:
    _accumulate_shares(blocks(shares.size(1), _COLUMNS), _WARPS, shares, leads, *shares.shape, _COLUMNS)
