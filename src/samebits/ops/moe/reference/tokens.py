"""Moves tokens to their experts' rows and back.

`places[t, j]` is the row of token t's j-th choice. Each row belongs to one choice. A choice that was dropped holds its
row's complement, which is negative: its row is written as zeros and never read.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.order import accumulator, add_pairs

# The accumulators of a dot product. Changing it changes bits.
LANES = 256


def place(order: Tensor, kept: Tensor) -> Tensor:
    """The inverse of the permutation `order`, with rows from `kept` on marked as dropped."""
    rows = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(rows).scatter_(0, order.long(), torch.where(rows < kept, rows, ~rows))


def collect(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, zero plus its rows times their weights, from its first choice to its last."""
    wide = accumulator(rows.dtype)
    total = rows.new_zeros(len(places), rows.size(1), dtype=wide)
    for choice, at in enumerate(places.unbind(1)):
        term = rows.index_select(0, at.clamp(min=0)).to(wide)
        if weights is not None:
            term *= weights[:, choice, None].to(wide)
        total += term.masked_fill_(at[:, None] < 0, 0)
    return total.to(rows.dtype)


def spread(tokens: Tensor, places: Tensor, weights: Tensor | None, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each token times its weight in each of its rows; and, given `rows`, each token's dot product with those."""
    wide = accumulator(tokens.dtype)
    out = tokens.new_empty(places.numel(), tokens.size(1))
    dots = None if rows is None or weights is None else weights.new_empty(places.shape)
    for choice, at in enumerate(places.unbind(1)):
        dropped = at < 0
        at = torch.where(dropped, ~at, at)
        term = tokens if weights is None else (tokens.to(wide) * weights[:, choice, None].to(wide)).to(tokens.dtype)
        out[at] = term.masked_fill(dropped[:, None], 0)
        if dots is not None and rows is not None:
            dots[:, choice] = _row_sums(tokens.to(wide) * rows.index_select(0, at).to(wide)).masked_fill_(dropped, 0)
    return out, dots


def _row_sums(terms: Tensor) -> Tensor:
    """Column c goes to lane c % LANES, in order from zero. Neighbouring lanes are then added in pairs."""
    total = terms.new_zeros(len(terms), LANES)
    for start in range(0, terms.size(1), LANES):
        part = terms[:, start : start + LANES]
        total += functional.pad(part, (0, LANES - part.size(1)))
    return add_pairs(total)
