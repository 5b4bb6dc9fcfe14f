"""Launches the CPU's recurrences."""

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.sequence.reference import stepwise as reference
from samebits.ops.sequence.reference.recurrent import WIDEST_KEY
from samebits.ops.sequence.reference.stepwise import CHAINS, Tokens, bounds_of

_advance = CpuKernel(__file__, "advance", ["CHAINS", "MOST_KEYS"])


@cpu_kernel_for(reference.advance)
def advance(
    out: Tensor, final: Tensor, initial: Tensor | None, x: Tokens, cu_seqlens: Tensor | None, scale: float, delta: bool
) -> None:
    sequences, heads, keys, values = final.shape
    bounds = torch.tensor(bounds_of(cu_seqlens, sequences, out.size(0)), device="cpu")
    _advance(
        sequences * heads * blocks(values, 16), out, final, initial, *x, bounds,
        heads, x.k.size(1), keys, values, *final.stride()[2:], delta, float_bits(scale), CHAINS, WIDEST_KEY,
    )  # fmt: skip
