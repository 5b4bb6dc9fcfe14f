"""The backward passes of softmax and the normalisation layers across hardware. Each takes ATen's arguments."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import HALVES
from samebits.ops._core.elementary.terms import Term, sqrt
from samebits.ops._core.elementwise import apply
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.sizes import blocks
from samebits.ops.norms.layers import in_format_of
from samebits.ops.norms.reference import gradients as reference
from samebits.ops.norms.reference.gradients import CHUNK, PART, Kind
from samebits.ops.reductions.rows import HARDWARE, checked_dims, is_filled, total

_Optional = Tensor | None
_Three = tuple[_Optional, _Optional, _Optional]
_OURS: dict[str, Any] = {"only_if": is_filled, **HARDWARE}


def _agree(x: Tensor, *counted: tuple[_Optional, int]) -> bool:
    """Whether each tensor has that many elements, and a dtype and a device that a kernel can read beside `x`."""
    given = [(x, x.numel()), *((each, count) for each, count in counted if each is not None)]
    dtypes = (torch.float64,) if x.dtype == torch.float64 else (*HALVES, torch.float32)
    return all(each.dtype in dtypes and (each.numel(), each.device) == (count, x.device) for each, count in given)


def _flat(x: _Optional) -> Any:
    return None if x is None else x.contiguous().view(-1)


@implements("_softmax_backward_data", name="softmax", given={"kind": "softmax"}, **_OURS)
@implements("_log_softmax_backward_data", name="log_softmax", given={"kind": "log_softmax"}, **_OURS)
def softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, *, kind: Kind) -> Served:
    dims = checked_dims(result, [dim])
    if dims is None or grad.shape != result.shape or not _agree(result, (grad, result.numel())):
        return None
    if dtype != grad.dtype and (dtype, grad.dtype) != (torch.float16, torch.float32):
        return None
    moves = bool(dims) and dims[0] != result.dim() - 1
    g, y = ((each.movedim(dim, -1) if moves else each).contiguous() for each in (grad, result))
    out, width = y.new_empty(y.shape, dtype=dtype), y.size(-1) if dims else 1
    g, y = g.view(-1, width), y.view(-1, width)
    backend.pick(reference.row_gradient, y)(out.view(y.shape), g, y, None, None, None, kind)
    return out.movedim(-1, dim).contiguous() if moves else out, "in_order"


@implements("_masked_softmax_backward", name="softmax", planned=False, **_OURS)
def masked_softmax_backward(grad: Tensor, result: Tensor, mask: Tensor, dim: int | None = None) -> Served:
    if mask.dtype != torch.bool or mask.shape != result.shape:
        return None
    g, y = grad.masked_fill(mask, 0), result.masked_fill(mask, 0)
    return softmax_backward(g, y, -1 if dim is None else dim, result.dtype, kind="softmax")


def _column_sums(grad: Tensor, x: Tensor, mean: _Optional, scale: Tensor, by_row: bool) -> Tensor:
    """As [2, columns, chunks]."""
    sums = x.new_empty(2, blocks(x.size(0), CHUNK), x.size(1), dtype=accumulator(x.dtype))
    backend.pick(reference.column_sums, x)(sums, grad, x, mean, scale, by_row)
    return sums.mT


def row_gradients(
    grad: Tensor, x: Tensor, mean: _Optional, scale: Tensor, weight: _Optional, bias: _Optional, needs: Sequence[bool]
) -> _Three:
    """Of layer norm, or without `mean` of RMS norm. There is a `scale` for each row."""
    g, rows = (each.contiguous().view(scale.numel(), -1) for each in (grad, x))
    mean, scale, out = _flat(mean), _flat(scale), x.new_empty(x.shape) if needs[0] else None
    if out is not None:
        backend.pick(reference.row_gradient, x)(out.view(rows.shape), g, rows, mean, scale, _flat(weight), "norm")
    if not (needs[1] or needs[2]):
        return out, None, None
    sums = _column_sums(g, rows, mean, scale, True)
    return out, _for_parameter(sums[1], weight, needs[1]), _for_parameter(sums[0], bias, needs[2])


def _for_parameter(sums: Tensor, like: _Optional, needed: bool) -> _Optional:
    """From [elements, partial sums]."""
    if like is None or not needed:
        return None
    return total(sums.unflatten(0, like.shape), [like.dim()], dtype=like.dtype)


@implements("native_layer_norm_backward", name="layer_norm", **_OURS)
def layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor,
    weight: _Optional, bias: _Optional, needs: Sequence[bool],
) -> Served:  # fmt: skip
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        return None
    width, rows = prod(shape), x.numel() // prod(shape)
    if not _agree(x, (grad, x.numel()), (mean, rows), (scale, rows), (weight, width), (bias, width)):
        return None
    return row_gradients(grad, x, mean, scale, weight, bias, needs), "in_order"


def _plane_gradients(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: _Optional,
    group: int, measured: bool, needs: Sequence[bool],
) -> _Three:  # fmt: skip
    """`shape` is [samples, channels, places]. Statistics that were `measured` depend on the input."""
    (samples, channels, places), wide = shape, accumulator(x.dtype)
    g, planes = grad.contiguous().view(shape), x.contiguous().view(shape)
    mean, scale, gain = _flat(mean), _flat(scale), _flat(weight)
    out = for_weight = for_bias = averages = None
    if needs[1] or needs[2] or measured:
        weighted = None
        if places == 1 and not group:
            sums = _column_sums(g.view(samples, -1), planes.view(samples, -1), mean, scale, False)
        else:
            sums = x.new_empty(2, channels, samples, blocks(places, PART), dtype=wide)
            weighted = x.new_empty(2, samples, channels, sums.size(3), dtype=wide) if group else None
            backend.pick(reference.plane_sums, x)(sums, weighted, g, planes, mean, scale, gain, group)
            sums = sums.flatten(2)
        if measured and needs[0]:
            terms = sums if weighted is None else weighted.view(2, mean.numel(), -1)
            averages = total(terms, [2], divisor=(group or samples) * places)
        like = x.new_empty(channels) if weight is None else weight
        for_weight, for_bias = _for_parameter(sums[1], like, needs[1]), _for_parameter(sums[0], like, needs[2])
    if needs[0]:
        out = x.new_empty(x.shape)
        backend.pick(reference.plane_gradient, x)(out.view(shape), g, planes, mean, scale, gain, averages, group)
        out = in_format_of(x, out)
    return out, for_weight, for_bias


@implements("native_group_norm_backward", name="group_norm", **_OURS)
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: _Optional,
    samples: int, channels: int, places: int, groups: int, needs: Sequence[bool],
) -> Served:  # fmt: skip
    if groups < 1 or channels % groups or x.numel() != samples * channels * places:
        return None
    if not _agree(x, (grad, x.numel()), (mean, samples * groups), (scale, samples * groups), (weight, channels)):
        return None
    shape = samples, channels, places
    return _plane_gradients(grad, x, shape, mean, scale, weight, channels // groups, True, needs), "in_order"


def _scale(variance: Term, eps: Term) -> Term:
    return 1 / sqrt(variance + eps)


@implements("native_batch_norm_backward", name="batch_norm", **_OURS)
@implements("batch_norm_backward", name="batch_norm", **_OURS)
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: _Optional, running_mean: _Optional, running_var: _Optional,
    mean: _Optional, scale: _Optional, training: bool, eps: float, needs: Sequence[bool], *_: Tensor,
) -> Served:  # fmt: skip
    if not training and running_var is not None:
        mean, scale = running_mean, apply(_scale, running_var, eps, dtype=accumulator(running_var.dtype))
    if x.dim() < 2 or mean is None or scale is None:
        return None
    if not _agree(x, (grad, x.numel()), *((each, x.size(1)) for each in (mean, scale, weight))):
        return None
    shape = x.size(0), x.size(1), prod(x.shape[2:])
    return _plane_gradients(grad, x, shape, mean, scale, weight, 0, training, needs), "in_order"


@implements("cudnn_batch_norm_backward", name="batch_norm", across="hardware")
def cudnn_batch_norm_backward(
    x: Tensor, grad: Tensor, weight: Tensor, running_mean: _Optional, running_var: _Optional,
    mean: _Optional, scale: _Optional, eps: float, reserve: Tensor,
) -> Served:  # fmt: skip
    return batch_norm_backward(grad, x, weight, None, None, mean, scale, True, eps, (True, True, True))


@implements("_weight_norm_interface_backward", name="weight_norm", planned=False, **_OURS)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Served:
    if not v.dim() or dim not in (0, v.dim() - 1) or grad.shape != v.shape:
        return None
    if not _agree(v, (grad, v.numel()), (g, v.size(dim)), (norms, v.size(dim))):
        return None
    wide, others = accumulator(v.dtype), [each for each in range(v.dim()) if each != dim]
    shape = [size if each == dim else 1 for each, size in enumerate(v.shape)]
    norms = norms.to(wide).reshape(shape)
    unit = v.to(wide) / norms
    for_g = total(grad.to(wide) * unit, others, True)
    for_v = (grad.to(wide) - unit * for_g) * (g.to(wide).reshape(shape) / norms)
    return (for_v.to(v.dtype).contiguous(), for_g.to(g.dtype).view(g.shape)), "fixed_point"
