"""A product of two matrices as 16 chains of fused multiply-adds, folded in halves. Term k goes to chain k % 16.

Zeros in front rotate the chains, and a rotation only swaps the two sides of some of the fold's additions. So padding
at either end moves no bit. Batches of matrices, such as attention's weights and values, take one chain, which zeros
anywhere leave as it is.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import accumulator

CHAINS = 16
# Elements of the result at a time.
_AT_ONCE = 1 << 14


def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    """`beta * addend + alpha * (a @ b)` of two matrices or two batches, into a dense `out` of its own. No size is 0.

    If `beta` and `alpha` are 1, the product is rounded before the addend joins it. PyTorch's `linear` adds its bias
    inside `addmm` or after `matmul`, depending on strides, and the two must agree.
    """
    wide, count = accumulator(a.dtype), CHAINS if a.dim() == 2 else 1
    left, right = (functional.pad(x.to(wide), (0, -a.size(-1) % count)) for x in (a, b.mT))
    rows = max(_AT_ONCE * b.size(-2) // b.numel(), 1)
    total = torch.cat([_folded(some.unsqueeze(-2), right.unsqueeze(-3), count) for some in left.split(rows, -2)], -2)
    if beta == alpha == 1:
        total = total if addend is None else total.to(out.dtype).to(wide) + addend.to(wide)
    else:
        total = total * alpha if addend is None else total * alpha + addend.to(wide) * beta
    out.copy_(total)


def _folded(left: Tensor, right: Tensor, count: int) -> Tensor:
    chains = left.new_zeros(count)
    for x, y in zip(left.split(count, -1), right.split(count, -1), strict=True):
        chains = multiply_add(x, y, chains)
    while chains.size(-1) > 1:
        low, high = chains.chunk(2, -1)
        chains = low + high
    # A sum that underflowed to -0 must not tell whether zeros followed it.
    return chains.squeeze(-1) + 0.0
