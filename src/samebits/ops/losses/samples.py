"""Samples of losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.calls import Axis, Call, backward, bytes_of, either, forward
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, probed, racing, small, timed, typical, upto


def _uneven_ctc(draw: Draw) -> Call:
    scores, labels = draw.values(7, 3, 4) / 4 - 1, draw.index(3, 4, size=3) + 1
    return backward(partial(F.ctc_loss, zero_infinity=True), scores, labels, [7, 4, 6], [4, 0, 2], upstream=None)


def _ctc(draw: Draw, batch: int, letters: int, spare_frames: int, classes: int, reduction: str = "mean") -> Call:
    batch, frames = draw.scaled(batch), 2 * letters + spare_frames
    labels = draw.index(batch, letters, size=classes - 1, skewed=False) + 1
    lengths = [torch.full((batch,), length, device=draw.device) for length in (frames, letters)]

    def loss(x: Tensor, labels: Tensor, frames: Tensor, letters: Tensor) -> Tensor:
        return F.ctc_loss(x.log_softmax(2), labels, frames, letters, reduction=reduction)

    return backward(loss, draw.values(frames, batch, classes), labels, *lengths, upstream=draw.upstream())


def _nll(draw: Draw, /, shape: Sequence[int], dtype: torch.dtype = F32, weighted: bool = False, **options: Any) -> Call:
    batch, classes, rows, columns = draw.planes(shape)
    scores = -draw.values(batch, classes, rows, columns, dtype=dtype).abs()
    target = draw.index(batch, columns, rows, size=classes).mT
    weight = draw.values(2 * classes, dtype=dtype).abs()[::2] if weighted else None
    return forward(partial(F.nll_loss, ignore_index=3, **options), scores, target, weight)


def _pixels(draw: Draw, loss: Callable[..., Tensor], batch: int, classes: int, side: int) -> Call:
    scores = draw.values(batch, classes, draw.scaled(side), side)
    return forward(loss, scores, draw.index(batch, *scores.shape[2:], size=classes, skewed=False))


def plain_loss(
    logits: Tensor, target: Tensor, z_loss: float = 0, reduction: str = "mean", ignore_index: int = -100, **options: Any
) -> Tensor:
    rows, flat = logits.reshape(-1, logits.size(-1)), target.reshape(-1).long()
    counted = flat != ignore_index
    each = F.cross_entropy(rows, flat, reduction="none", ignore_index=ignore_index, **options)
    each = each + z_loss * (rows.logsumexp(1) * counted).square() if z_loss else each
    if reduction == "none":
        return each.view(target.shape)
    return each.sum() / counted.sum() if reduction == "mean" else each.sum()


def _targets(draw: Draw, rows: int, classes: int) -> Tensor:
    target = draw.index(rows, size=classes, skewed=False)
    target[0], target[1:2] = classes - 1, -100
    return target


def _fused(draw: Draw, /, classes: int, dtype: torch.dtype, overwrite: bool, rows: int = 3, **options: Any) -> Call:
    loss = either(partial(ops.fused_cross_entropy, overwrite_logits=overwrite), plain_loss)

    # Divided, so that the loss does not set the tolerance for its gradient.
    def call(logits: Tensor, target: Tensor) -> Any:
        return loss(logits * 1, target, **options).to(logits.dtype) / 16

    inputs = draw.values(rows, classes, dtype=dtype), _targets(draw, rows, classes)
    return backward(call, *inputs, upstream=partial(torch.full_like, fill_value=32), with_result=True)


def vocabulary(draw: Draw, tokens: int, classes: int, dtype: torch.dtype, by_name: bool = True) -> Call:
    logits = draw.values(draw.scaled(tokens), classes, dtype=dtype)
    target = draw.index(len(logits), size=classes, skewed=False)
    loss = either(ops.fused_cross_entropy, F.cross_entropy) if by_name else F.cross_entropy
    return backward(loss, logits, target, upstream=None, least_bytes=bytes_of(logits, target, logits))


def _smoothed_projection(draw: Draw) -> Call:
    loss = either(ops.linear_cross_entropy, lambda x, weight, *args, **rest: plain_loss(x @ weight.T, *args, **rest))
    inputs = draw.values(4, 8), draw.values(40, 8), _targets(draw, 4, 40)
    return backward(lambda *args: loss(*args, **_BOTH) * 3, *inputs, leaves=2, upstream=None)


def _projection(draw: Draw, tokens: int, classes: int, width: int, dtype: torch.dtype = F32) -> Call:
    tokens, classes = draw.scaled(tokens), draw.scaled(classes)
    x, target = draw.values(tokens, width, dtype=dtype), draw.index(tokens, size=classes, skewed=False)
    loss = either(ops.linear_cross_entropy, lambda x, weight, y: F.cross_entropy(F.linear(x, weight).float(), y))
    return backward(loss, x, draw.values(classes, width, dtype=dtype) / width**0.5, target, leaves=2, upstream=None)


_BOTH: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 0.01}


def _ignoring(draw: Draw, tokens: int, reduction: str) -> Call:
    """Padding is ignored targets."""
    scores, target, weight = draw.values(tokens, 7).abs(), draw.index(tokens, size=7), draw.between(0.5, 2, 7)
    return forward(partial(F.nll_loss, reduction=reduction), scores, target, weight, padded=Axis((0, 0), None, -100))


def _each_image(draw: Draw, *shape: int) -> Call:
    """Padding is columns of ignored pixels."""

    def losses(scores: Tensor, target: Tensor) -> Tensor:
        return torch.stack([F.nll_loss(x[None], y[None], reduction="sum") for x, y in zip(scores, target, strict=True)])

    scores, target = draw.values(*shape), draw.index(shape[0], *shape[2:], size=shape[1])
    return forward(losses, scores, target, rows=Axis((0, 0), 0), padded=Axis((3, 2), None, -100))


SAMPLES: dict[str, list[Sample]] = {
    "ctc_loss_backward": [
        typical("small: ctc", _uneven_ctc),
        any_shape("even", _ctc, upto(3), upto(80), upto(9), 5),
        # PyTorch takes its atomic path for long inputs or large batches.
        racing("long", _ctc, 16, 60, 280, 8, "none"),
        timed("ctc_loss bwd", _ctc, 32, 60, 280, 32),
    ],
    "nll_loss2d": [
        typical("sum: spatial nll", _nll, (2, 5, 19, 37), weighted=True),
        small("sum: spatial nll f16", _nll, (2, 5, 19, 37), F16),
        small("sum: spatial nll bf16 sum", _nll, (2, 5, 19, 37), BF16, weighted=True, reduction="sum"),
        small("sum: spatial nll f64", _nll, (2, 5, 19, 37), F64),
        any_shape("mean", _nll, (upto(3), about(4), upto(40), upto(40))),
        probed("weighted sum", _nll, (32, 3, 256, 64), weighted=True, reduction="sum"),
        racing("mean", _pixels, F.nll_loss, 300, 5, 64),
        timed("cross_entropy 2d (segmentation)", _pixels, F.cross_entropy, 8, 21, 256),
    ],
    "fused_cross_entropy": [
        typical("rows: cross-entropy of several steps", _fused, 4104, BF16, False),
        small("rows: cross-entropy smoothed, odd width", _fused, 37, F64, False, reduction="sum", **_BOTH),
        typical("overwrite: cross-entropy in place", _fused, 1032, F32, True, **_BOTH),
        small("overwrite: cross-entropy in place, float16", _fused, 37, F16, True),
        any_shape("apart", _fused, about(1000), F32, False, upto(20)),
        any_shape("in place", _fused, about(1000), F32, True, upto(20)),
        probed("mean", vocabulary, 1024, 5000, F32),
        timed("fused_cross_entropy 8192x128k bf16 bwd by name", vocabulary, 8192, 128_000, BF16),
    ],
    "linear_cross_entropy": [
        small("chunks: projected cross-entropy", _smoothed_projection),
        any_shape("mean", _projection, upto(20), about(300), about(8)),
        probed("mean", _projection, 2048, 5000, 32),
        timed("linear_cross_entropy 8192x4096x128k bf16 bwd by name", _projection, 8192, 128_000, 4096, BF16),
    ],
}

BATCHES: dict[str, list[Sample]] = {
    "nll_loss": [
        small("fixed_point: tokens", _ignoring, 300, "mean"),
        small("fixed_point: pixels", _nll, (2, 5, 19, 37), BF16, reduction="sum"),
        by_row("a sum of tokens", _ignoring, 300, "sum"),
        by_row("a sum of pixels", _each_image, 6, 3, 9, 37),
    ],
}


def _classes(draw: Draw, /, loss: Callable[..., Tensor], *shape: int, **options: Any) -> Call:
    scores, target = draw.values(*shape), draw.index(shape[0], *shape[2:], size=shape[1])
    weight, upstream = draw.between(0.5, 2, shape[1]), draw.upstream(near_one=True)
    return backward(
        lambda x, y, weight: loss(x, y, weight=weight, **options),
        scores, target, weight, upstream=upstream, with_result=True, signed_zeros=False,
    )  # fmt: skip


def _pairs(draw: Draw, /, loss: Callable[..., Tensor], **options: Any) -> Call:
    x, target = draw.between(0.1, 0.9, 2, 6, 7)
    return backward(partial(loss, **options), x, target, upstream=draw.upstream(), with_result=True)


HARDWARE: dict[str, list[Sample]] = {
    "nll_loss": [
        small("placed: tokens", _classes, F.nll_loss, 30, 7, ignore_index=3),
        small("placed: pixels", _classes, F.nll_loss, 2, 5, 3, 4, reduction="none"),
    ],
    "mse_loss": [small("formula: mean", _pairs, F.mse_loss)],
    "huber_loss": [small("formula: each", _pairs, F.smooth_l1_loss, beta=0.3, reduction="none")],
    "binary_cross_entropy": [
        small("formula: sum", _pairs, F.binary_cross_entropy, reduction="sum"),
        small("formula: logits", _pairs, F.binary_cross_entropy_with_logits),
    ],
    "margin_loss": [small("formula: classes", _classes, F.multi_margin_loss, 6, 5)],
    "ctc_loss": [small("formula: uneven", _uneven_ctc)],
    "fused_cross_entropy": [
        typical("rows: smoothed", _fused, 40, F32, False, **_BOTH),
        any_shape("tokens", _fused, about(1000), F32, False, upto(20)),
    ],
}
