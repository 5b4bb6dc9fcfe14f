"""Samples of softmax and the normalisation layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from samebits.ops._core.calls import Axis, Call, backward, forward
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, small, typical, upto

_ROWS = Axis((0,), 0)


def _softmax(draw: Draw, /, op: Callable[..., Tensor], *shape: int, fill: float = -torch.inf, **kind: Any) -> Call:
    """Along the second dimension. Scores reach down to where their shares are subnormal."""
    return forward(lambda x: op(x, 1), draw.values(*shape, **kind) * 16, rows=_ROWS, padded=Axis((1,), 1, fill))


def _layer_norm(draw: Draw, /, rows: int, width: int, dtype: torch.dtype = F32, **kind: Any) -> Call:
    x, weight, bias = draw.values(rows, width, dtype=dtype, **kind), *draw.values(2, width, dtype=dtype)
    return forward(lambda x, *affine: functional.layer_norm(x, (width,), *affine), x, weight, bias, rows=_ROWS)


def _rms_norm(draw: Draw, /, rows: int, width: int, dtype: torch.dtype = F32, **kind: Any) -> Call:
    # On a CPU, only inference reaches the fused op's override.
    @torch.inference_mode(draw.device == "cpu")
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), weight, 1e-6)

    return forward(norm, draw.values(rows, width, dtype=dtype, **kind), draw.values(width, dtype=dtype), rows=_ROWS)


def _group_norm(draw: Draw, groups: int, *shape: int, dtype: torch.dtype = F32) -> Call:
    x, weight, bias = draw.values(*shape, dtype=dtype), *draw.values(2, shape[1], dtype=dtype)
    return forward(lambda x, *affine: functional.group_norm(x, groups, *affine), x, weight, bias, rows=_ROWS)


def _batch_norm(draw: Draw, *shape: int, dtype: torch.dtype = F32) -> Call:
    mean, weight, bias = draw.values(3, shape[1], dtype=dtype)
    x, variance = draw.values(*shape, dtype=dtype), draw.between(0.5, 2, shape[1], dtype=dtype)
    return forward(functional.batch_norm, x, mean, variance, weight, bias, rows=_ROWS)


def _instance_norm(draw: Draw, *shape: int) -> Call:
    x, weight, bias = draw.values(*shape), *draw.values(2, shape[1])
    return forward(lambda x, *affine: functional.instance_norm(x, None, None, *affine), x, weight, bias, rows=_ROWS)


def _weight_norm(draw: Draw, dim: int, *shape: int) -> Call:
    g = draw.values(*(size if at == dim else 1 for at, size in enumerate(shape)))
    layer: Any = weight_norm(torch.nn.Conv1d(1, 1, 1, device="meta"), dim=dim)
    return forward(layer.parametrizations.weight[0], g, draw.values(*shape), rows=Axis((dim, dim), dim))


BATCHES: dict[str, list[Sample]] = {
    "softmax": [
        typical("fixed_point: rows", _softmax, torch.softmax, 20, 200, special=3000),
        small("fixed_point: classes of pixels bf16", _softmax, torch.softmax, 2, 21, 24, dtype=BF16),
        any_shape("keys", _softmax, torch.softmax, upto(9), upto(20_000)),
        by_row("keys", _softmax, torch.softmax, 6, 77),
        by_row("keys under the least number f16", _softmax, torch.softmax, 6, 77, 3, fill=-65504, dtype=F16),
        by_row("keys f64", _softmax, torch.softmax, 6, 77, dtype=F64),
    ],
    "log_softmax": [
        small("fixed_point: a vocabulary", _softmax, torch.log_softmax, 1, 17_001),
        small("fixed_point: short rows f16", _softmax, torch.log_softmax, 30, 8, dtype=F16, special=200),
        by_row("a vocabulary", _softmax, torch.log_softmax, 6, 5000),
    ],
    "layer_norm": [
        typical("fixed_point: tokens", _layer_norm, 20, 384, special=20_000),
        small("fixed_point: odd width bf16", _layer_norm, 3, 1031, BF16),
        any_shape("tokens", _layer_norm, upto(200), about(64)),
        by_row("tokens", _layer_norm, 6, 384),
        by_row("tokens f64", _layer_norm, 6, 50, F64),
    ],
    "rms_norm": [
        small("fixed_point: tokens", _rms_norm, 9, 128, special=3000),
        by_row("tokens", _rms_norm, 6, 2048),
    ],
    "group_norm": [
        typical("fixed_point: planes", _group_norm, 2, 3, 6, 5, 8),
        small("fixed_point: vectors f16", _group_norm, 2, 3, 8, dtype=F16),
        any_shape("planes", _group_norm, 2, upto(4), 4, upto(3000, 2)),
        by_row("planes", _group_norm, 4, 6, 8, 9, 7),
        by_row("planes f64", _group_norm, 4, 6, 8, 5, dtype=F64),
    ],
    "batch_norm": [
        small("fixed_point: planes", _batch_norm, 2, 5, 3, 7),
        small("fixed_point: vectors bf16", _batch_norm, 40, 72, dtype=BF16),
        small("fixed_point: instances", _instance_norm, 2, 3, 1100),
        by_row("planes", _batch_norm, 6, 20, 3, 7),
        by_row("instances", _instance_norm, 6, 5, 9, 7),
    ],
    "weight_norm": [
        small("fixed_point: filters", _weight_norm, 0, 6, 5, 3),
        by_row("last dimension", _weight_norm, 2, 30, 50, 6),
    ],
}


def _trained(draw: Draw, op: Callable[..., Tensor], *shapes: tuple[int, ...], dtype: torch.dtype = F32) -> Call:
    inputs = (draw.between(-2, 3, *shape, dtype=dtype) for shape in shapes)
    return backward(op, *inputs, leaves=len(shapes), upstream=draw.upstream(dtype=dtype), with_result=True)


def _affine(draw: Draw, op: Callable[..., Tensor], *shape: int, dtype: torch.dtype = F32) -> Call:
    """With a weight and a bias along the second dimension."""
    return _trained(draw, op, shape, shape[1:2], shape[1:2], dtype=dtype)


def _layers(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _groups(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(x, 2, weight, bias)


def _batches(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With the running statistics, as two more rows."""
    running = weight.new_zeros(weight.shape), weight.new_ones(weight.shape)
    return torch.cat([functional.batch_norm(x, *running, weight, bias, True).flatten(), *running])


def _stored(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, bias.detach(), weight.detach().abs(), weight, bias)


HARDWARE: dict[str, list[Sample]] = {
    "softmax": [small("in_order: keys", _trained, lambda x: x.softmax(1), (5, 40))],
    "log_softmax": [small("in_order: classes", _trained, lambda x: x.log_softmax(0), (9, 5))],
    "layer_norm": [
        typical("in_order: tokens", _affine, _layers, 3, 520),
        any_shape("tokens", _affine, _layers, upto(100), about(64)),
    ],
    "rms_norm": [
        small("fixed_point: tokens", _trained, lambda x, w: functional.rms_norm(x, (24,), w), (35, 24), (24,))
    ],
    "group_norm": [small("in_order: planes", _affine, _groups, 2, 4, 3, 5)],
    "batch_norm": [
        typical("in_order: planes", _affine, _batches, 3, 4, 4, 5),
        any_shape("planes", _affine, _batches, upto(6, 2), about(4), upto(12), upto(12)),
        small("in_order: vectors", _affine, _batches, 35, 6),
        small("in_order: stored statistics", _affine, _stored, 2, 3, 5),
    ],
    "weight_norm": [small("fixed_point: filters", _trained, torch._weight_norm, (4, 5, 3), (4, 1, 1))],
    "renorm": [small("fixed_point: rows", lambda draw: forward(torch.renorm, draw.values(6, 9), 2, 0, 1))],
}
