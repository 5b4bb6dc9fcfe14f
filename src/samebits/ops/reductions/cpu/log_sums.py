"""`reference.log_sums.accumulate` in one launch."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.reductions.reference import log_sums as reference

_accumulate = CpuKernel(__file__, "accumulate")
_BREADTH = 512


@cpu_kernel_for(reference.accumulate)
def accumulate(shares: Tensor, leads: Tensor) -> None:
    _accumulate(blocks(shares.size(1), _BREADTH), shares, leads, *shares.shape, _BREADTH)
