"""`reference.running.update` in one launch."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, divide, store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops.norms.reference import running as reference

_BLOCK, _WARPS = 128, 4


@Kernel
def _update_running(
    running_mean: tl.tensor, running_var: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    channels: tl.int64, count: tl.int64, kept_bits: tl.int64, taken_bits: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, kept, taken = at < channels, accumulator_of(kept_bits, mean), accumulator_of(taken_bits, mean)
    centre = tl.load(mean + at, live, other=0)
    spread = tl.load(variance + at, live, other=0) * divide(count.to(kept.dtype), (count - 1).to(kept.dtype))
    store_quickly(running_mean + at, widen(tl.load(running_mean + at, live, other=0)) * kept + centre * taken, live)
    store_quickly(running_var + at, widen(tl.load(running_var + at, live, other=0)) * kept + spread * taken, live)


@kernel_for(reference.update)
def update(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    sizes = mean.numel(), count, float_bits(1 - momentum), float_bits(momentum)
    _update_running(blocks(mean.numel(), _BLOCK), _WARPS, running_mean, running_var, mean, variance, *sizes, _BLOCK)
