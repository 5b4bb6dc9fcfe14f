"""A matrix product for each group of rows. It reads the offsets on the host."""

from itertools import pairwise

import torch
from torch import Tensor


def _groups(offsets: Tensor, rows: int) -> list[slice]:
    bounds = [0, *offsets.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > rows:
        raise ValueError(f"offsets must be the groups' ends, ascending from 0 to at most {rows}; got {bounds[1:]}")
    return [slice(*pair) for pair in pairwise(bounds)]


def product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`x[rows of g] @ weight[g]` for each group g, and zeros in the rows after the last."""
    out = x.new_zeros(len(x), weight.size(2))
    for group, rows in enumerate(_groups(offsets, len(x))):
        torch.mm(x[rows], weight[group], out=out[rows])
    return out


def outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a[rows of g].T @ b[rows of g]` for each group g."""
    out = a.new_empty(len(offsets), a.size(1), b.size(1))
    for group, rows in enumerate(_groups(offsets, len(a))):
        torch.mm(a[rows].T, b[rows], out=out[group])
    return out
