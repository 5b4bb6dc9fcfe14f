"""`reference.running.update` in one launch."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import float_bits
from samebits.ops.norms.reference import running as reference

_update = CpuKernel(__file__, "update")


@cpu_kernel_for(reference.update)
def update(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    _update(1, running_mean, running_var, mean, variance, mean.numel(), count, float_bits(momentum))
