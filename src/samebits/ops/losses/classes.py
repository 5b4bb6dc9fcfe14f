"""The losses that take class numbers, across hardware. Each takes ATen's arguments.

PyTorch's unreduced NLL kernels make at most one product for a target, which every device rounds alike. So they pick and
place the values, and report a class that is out of range.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.losses.elementwise import MEAN, UNREDUCED, reduced, require
from samebits.ops.reductions.rows import HARDWARE, is_filled, total

aten = torch.ops.aten
_OURS: dict[str, Any] = {"planned": False, "only_if": is_filled, **HARDWARE}


def _has_scores(grad: Tensor, scores: Tensor, *_: object, **__: object) -> bool:
    return scores.numel() > 0


_BACKWARD: dict[str, Any] = _OURS | {"only_if": _has_scores}


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulator(x.dtype))


def _weights(target: Tensor, weight: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    """Each target's. PyTorch's kernel reports one that is out of range."""
    classes = target.long()
    if weight is None:
        return (classes != ignored).to(dtype)
    return weight.reshape(-1)[classes.clamp(0, weight.numel() - 1)].to(dtype).masked_fill(classes == ignored, 0)


def _sum(x: Tensor, dtype: torch.dtype) -> Tensor:
    return total(x, range(x.dim()), dtype=dtype)


@implements("nll_loss_forward", name="nll_loss", **_OURS)
@implements("nll_loss2d_forward", name="nll_loss", given={"spatial": True}, **_OURS)
def nll_loss(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, spatial: bool = False
) -> Served:
    """The loss and the total weight."""
    lone = scores.dim() == 1 and not spatial
    if lone and (target.dim() > 1 or target.numel() != 1):
        return None
    if lone:
        scores, target = scores[None], target.reshape(1)
    op = aten.nll_loss2d_forward if spatial else aten.nll_loss_forward
    losses = native(op.default, scores, target, weight, UNREDUCED, ignored)[0]
    if reduction == UNREDUCED:
        return (losses.view(()) if lone else losses, scores.new_zeros(())), "picked"
    wide = accumulator(scores.dtype)
    loss, count = _sum(losses, wide), _sum(_weights(target, weight, ignored, wide), wide)
    return ((loss / count if reduction == MEAN else loss).to(scores.dtype), count.to(scores.dtype)), "fixed_point"


@implements("nll_loss_backward", name="nll_loss", **_BACKWARD)
@implements("nll_loss2d_backward", name="nll_loss", given={"spatial": True}, **_BACKWARD)
def nll_loss_backward(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, count: Tensor,
    *, spatial: bool = False,
) -> Served:  # fmt: skip
    shape, wide = scores.shape, accumulator(scores.dtype)
    if scores.dim() == 1 and target.numel() == grad.numel() == 1 and not spatial:
        scores, target, grad = scores[None], target.reshape(1), grad.reshape(1)
    if scores.dtype not in FLOATS or (weight is not None and (weight.numel(),) != scores.shape[1:2]):
        return None
    if grad.shape != target.shape if reduction == UNREDUCED else grad.numel() != 1:
        return None
    each, weights = grad.to(wide), _weights(target, weight, ignored, wide)
    if reduction == MEAN:
        # A half type holds the total weight roughly, or not at all.
        each = each / (count if count.dtype == wide else _sum(weights, wide))
    op = aten.nll_loss2d_backward if spatial else aten.nll_loss_backward
    placed = native(op.default, (each * weights).to(scores.dtype), scores, target, None, UNREDUCED, ignored, count)
    return placed.view(shape) if len(shape) == 1 else placed, "placed"


def _violations(
    scores: Tensor, target: Tensor, power: float, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor] | None:
    """By how much each other class is within the margin, each row's factor, and its class. All are matrices."""
    classes = scores.size(-1) if scores.dim() else 1
    if scores.dim() > 2 or scores.dtype not in FLOATS or target.dtype != torch.int64 or power not in (1, 2):
        return None
    if target.dim() > 1 or target.numel() * classes != scores.numel():
        return None
    if weight is not None and weight.shape != (classes,):
        return None
    x, own = _widened(scores).reshape(-1, classes), target.reshape(-1, 1)
    require((own >= 0) & (own < classes), f"multi_margin_loss: target out of range. Give 0 to {classes - 1}.")
    within = (margin - x.gather(1, own) + x).scatter(1, own, 0)
    factors = x.new_ones(own.shape) if weight is None else weight.to(x.dtype)[own]
    return within.where(within > 0, 0), factors / classes, own


@implements("multi_margin_loss", name="margin_loss", **_OURS)
def multi_margin_loss(
    scores: Tensor, target: Tensor, power: float = 1, margin: float = 1, weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Served:  # fmt: skip
    if (found := _violations(scores, target, power, margin, weight)) is None:
        return None
    within, factors, _ = found
    losses = (within if power == 1 else within * within).sum(1, keepdim=True) * factors
    return reduced(losses.view(target.shape), reduction, scores.dtype), "formula"


@implements("multi_margin_loss_backward", name="margin_loss", **_BACKWARD)
def multi_margin_loss_backward(
    grad: Tensor, scores: Tensor, target: Tensor, power: float, margin: float, weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Served:  # fmt: skip
    if (found := _violations(scores, target, power, margin, weight)) is None:
        return None
    within, factors, own = found
    slopes = (within > 0).to(within.dtype) if power == 1 else within * 2
    slopes = slopes.scatter(1, own, -slopes.sum(1, keepdim=True)) * factors
    return _for_scores(slopes, grad, scores, reduction)


def _for_scores(slopes: Tensor, grad: Tensor, scores: Tensor, reduction: int) -> Served:
    each = _widened(grad).reshape(-1, 1) / (len(slopes) if reduction == MEAN else 1)
    return (slopes * each).to(scores.dtype).contiguous().view(scores.shape), "formula"


def _labels(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """As matrices: the scores, the labels, which of those come before the first -1, and which classes they name."""
    if scores.dim() > 2 or scores.dtype not in FLOATS or target.dtype != torch.int64:
        return None
    if target.shape != scores.shape and (target.numel(), scores.numel(), target.dim() < 2) != (1, 1, True):
        return None
    classes = scores.size(-1) if scores.dim() else 1
    x, labels = _widened(scores).reshape(-1, classes), target.reshape(-1, classes)
    require((labels >= -1) & (labels < classes), f"multilabel_margin_loss: give targets from -1 to {classes - 1}.")
    listed = (labels < 0).cumsum(1) == 0
    named = listed.new_zeros(len(x), classes + 1).scatter_(1, labels.where(listed, classes), True)[:, :classes]
    return x, labels.where(listed, 0), listed, named


def _label_violations(x: Tensor, labels: Tensor, listed: Tensor, named: Tensor, at: int) -> Tensor:
    """Against each row's label at one place in its list."""
    within = 1 - x.gather(1, labels[:, at, None]) + x
    return within.where((within > 0) & ~named & listed[:, at, None], 0)


@implements("multilabel_margin_loss_forward", name="margin_loss", **_OURS)
def multilabel_margin_loss(scores: Tensor, target: Tensor, reduction: int) -> Served:
    if (found := _labels(scores, target)) is None:
        return None
    x, _, listed, named = found
    terms = torch.zeros_like(x)
    for at in range(int(listed.sum(1).max())):
        terms += _label_violations(*found, at)
    loss = reduced((terms.sum(1) / x.size(1)).view(scores.shape[:-1]), reduction, scores.dtype)
    return (loss, named.to(scores.dtype).contiguous().view(target.shape)), "formula"


@implements("multilabel_margin_loss_backward", name="margin_loss", **_BACKWARD)
def multilabel_margin_loss_backward(grad: Tensor, scores: Tensor, target: Tensor, reduction: int, _: Tensor) -> Served:
    if (found := _labels(scores, target)) is None:
        return None
    x, labels, listed, __ = found
    counts = torch.zeros_like(labels)
    for at in range(int(listed.sum(1).max())):
        violated = (_label_violations(*found, at) > 0).long()
        counts += violated.scatter_add(1, labels[:, at, None], -violated.sum(1, keepdim=True))
    return _for_scores(counts.to(x.dtype) / x.size(1), grad, scores, reduction)
