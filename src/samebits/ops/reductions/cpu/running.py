"""`reference.running.running_sum` in one launch."""

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.reductions.reference import running as reference

_running_sum = CpuKernel(__file__, "running_sum", ("WIDE_TERMS",))
_ELEMENTS = 1 << 12


@cpu_kernel_for(reference.running_sum)
def running_sum(out: Tensor, x: Tensor) -> None:
    height = blocks(_ELEMENTS, x.size(1))
    _running_sum(blocks(x.size(0), height), out, x, *x.shape, height, x.dtype == torch.float64)
