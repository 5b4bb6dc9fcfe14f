"""A product across hardware, from chains of fused multiply-adds (in float64, of products and sums).

In two matrices, each CHAIN terms make a chain, the chains of each GROUP terms are added in order, and then the groups.
Short chains keep every row as accurate as a BLAS library's, wherever its large terms lie. Batches of matrices, such as
attention's weights and values, take one chain, which zeros anywhere leave as it is. Every sum starts from +0.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import accumulator

CHAIN, GROUP = 64, 1024
# Chains at a time.
_AT_ONCE = 1 << 16


def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    """`beta * addend + alpha * (a @ b)` of two matrices or two batches, into a dense `out` of its own. No size is 0."""
    finish(out, one_chain(a, b) if a.dim() == 3 else in_groups(a, b), addend, beta, alpha)


def finish(out: Tensor, total: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    """A half type is rounded once, after the addend has joined."""
    out.copy_(total * alpha if addend is None else total * alpha + addend.to(total.dtype) * beta)


def one_chain(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros((), dtype=accumulator(a.dtype))
    for x, y in zip(a.to(total.dtype).split(1, -1), b.to(total.dtype).split(1, -2), strict=True):
        total = multiply_add(x, y, total)
    # A sum that underflowed to -0 must not tell whether zeros followed it.
    return total + 0.0


def in_groups(a: Tensor, b: Tensor) -> Tensor:
    length = min(CHAIN, a.size(1))
    left, right = (functional.pad(x, (0, -a.size(1) % length)).unflatten(1, (-1, length)) for x in (a, b.T))
    totals = []
    for rows in left.split(max(_AT_ONCE * length // right.numel(), 1)):
        chains = one_chain(rows.transpose(0, 1), right.permute(1, 2, 0))
        totals.append(in_order([in_order([*group]) for group in chains.split(GROUP // CHAIN)]))
    return torch.cat(totals)


def in_order(terms: list[Tensor]) -> Tensor:
    return sum(terms, terms[0].new_zeros(()))
