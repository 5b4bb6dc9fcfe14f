"""The backward passes of softmax and the norms. Each step is one operation in float32, or in float64 for such inputs.

A gradient needs no freedom from padding, so these sums have a fixed order, which takes one walk over the terms.
All tensors are contiguous, and not empty. `scale` holds the reciprocals of the standard deviations.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference import elementary
from samebits.ops._core.reference.order import accumulator

Kind = Literal["softmax", "log_softmax", "norm"]

# These decide the bits: a row's accumulators, the places in a part of a plane, and the rows in a chunk of a column.
ACCUMULATORS, PART, CHUNK = 256, 4096, 32


def _wide(x: Tensor) -> Tensor:
    return x.to(accumulator(x.dtype))


def _in_pieces(terms: Tensor, length: int) -> Tensor:
    """The last dimension as [pieces, length]. Accumulators start at +0, so the zeros at the end change nothing."""
    return functional.pad(terms, (0, -terms.size(-1) % length)).reshape(*terms.shape[:-1], -1, length)


def _in_order(terms: Tensor, dim: int) -> Tensor:
    total = torch.zeros_like(terms.select(dim, 0))
    for step in terms.unbind(dim):
        total += step
    return total


def _along(terms: Tensor) -> Tensor:
    """Deal the last dimension to the accumulators. Then add their second half to the first, until one is left."""
    total = _in_order(_in_pieces(terms, min(1 << (terms.size(-1) - 1).bit_length(), ACCUMULATORS)), -2)
    while (half := total.size(-1) // 2) > 0:
        total = total[..., :half] + total[..., half:]
    return total


def _standardised(x: Tensor, mean: Tensor | None, scale: Tensor, *shape: int) -> Tensor:
    return (_wide(x) if mean is None else _wide(x) - _wide(mean).view(shape)) * _wide(scale).view(shape)


def row_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor | None, weight: Tensor | None, kind: Kind
) -> None:
    """Along a matrix's rows. For softmax, `x` is the result. A norm with no `mean` is RMS norm."""
    g = _wide(grad) if weight is None else _wide(grad) * _wide(weight).view(-1)
    if kind == "softmax":
        out.copy_((g - _along(g * _wide(x))) * _wide(x))
    elif kind == "log_softmax":
        out.copy_(g - elementary.exp(_wide(x)) * _along(g))
    else:
        assert scale is not None
        y, width = _standardised(x, mean, scale, -1, 1), g.new_full((), x.size(1))
        centred = g if mean is None else g - _along(g) / width
        out.copy_((centred - y * (_along(g * y) / width)) * _wide(scale).view(-1, 1))


def column_sums(sums: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor, by_row: bool) -> None:
    """`sums` is [2, chunks, columns]: of the gradient, and of its product with the standardised input.

    There are statistics for each row, or else for each column.
    """
    y = _standardised(x, mean, scale, *((-1, 1) if by_row else (1, -1)))
    sums.copy_(_in_order(_in_pieces(torch.stack([_wide(grad), _wide(grad) * y]).mT, CHUNK), -1).mT)


def _for_each_channel(statistic: Tensor, channels: int, group: int) -> Tensor:
    return _wide(statistic).repeat_interleave(group or 1).view(-1, channels, 1)


def plane_sums(
    sums: Tensor, weighted: Tensor | None, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor,
    weight: Tensor | None, group: int,
) -> None:  # fmt: skip
    """As `column_sums`, along the places of [samples, channels, places]. `sums` is [2, channels, samples, parts].

    `weighted` takes them times the weight, as [2, samples, channels, parts]. `group` is as in `layers.standardise`.
    """
    centre, factor = (_for_each_channel(each, x.size(1), group) for each in (mean, scale))
    terms = torch.stack([_wide(grad), _wide(grad) * ((_wide(x) - centre) * factor)])
    found = _along(_in_pieces(terms, min(x.size(2), PART)))[..., 0]
    sums.copy_(found.transpose(1, 2))
    if weighted is not None:
        weighted.copy_(found if weight is None else found * _wide(weight).view(-1, 1))


def plane_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None,
    averages: Tensor | None, group: int,
) -> None:  # fmt: skip
    """`averages` is [2, statistics]: the means of those terms, weighted in a group. Stored statistics have none."""
    centre, factor = (_for_each_channel(each, x.size(1), group) for each in (mean, scale))
    g, last = _wide(grad), factor
    if weight is not None:
        g, last = (g * _wide(weight).view(-1, 1), last) if group else (g, last * _wide(weight).view(-1, 1))
    if averages is not None:
        first, second = (_for_each_channel(each, x.size(1), group) for each in averages)
        g = g - first - (_wide(x) - centre) * factor * second
    out.copy_(g * last)
