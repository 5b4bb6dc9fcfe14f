"""Embedding tables: their backward is an ordered segment sum of the gradient's rows."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.grouping import group, reduce_by_index
from samebits.ops._core.reference.order import Reduce, accumulator
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops._core.reference.terms import count_below
from samebits.ops._core.registry import Served, always, implements
from samebits.ops.indexing.ops import index_select
from samebits.ops.pooling.reference import maxima as maxima_reference
from samebits.runtime import custom_ops, usage

BAG_SUM, BAG_MEAN, BAG_MAX = range(3)


def _table_gradient(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool,
    source: Tensor | None = None, weights: Tensor | None = None, chosen: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = grad.new_empty(rows, grad.size(1))
    if not out.numel() or not indices.numel():
        return out.zero_()
    reduce: Reduce = "mean" if by_frequency else "sum"
    index = indices.reshape(1, -1, 1)
    reduce_by_index(out.unsqueeze(0), index, grad.unsqueeze(0), reduce, "zero", False, source, weights, chosen)
    if 0 <= padding < rows:
        out[padding].zero_()
    return out


def _usable(grad: Tensor, indices: Tensor, rows: int) -> bool:
    return grad.dtype in FLOATS and indices.dtype in INDEX_TYPES and indices.device == grad.device and rows > 0


@implements("embedding_dense_backward", name="embedding_backward", native_repeats=always)
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Served:
    if not (_usable(grad, indices, rows) and grad.dim() and grad.numel() == indices.numel() * grad.size(-1)):
        return None
    return _table_gradient(
        grad.reshape(indices.numel(), grad.size(-1)), indices, rows, padding, by_frequency
    ), "segment"


def _bags_add(*args: object) -> bool:
    return args[7] != BAG_MAX


@implements("_embedding_bag_dense_backward", name="embedding_bag_backward", native_repeats=_bags_add)
def embedding_bag_backward(
    grad: Tensor, indices: Tensor, bag_of: Tensor, bag_size: Tensor, maxima: Tensor, rows: int,
    by_frequency: bool, mode: int, per_sample_weights: Tensor | None, padding: int = -1,
) -> Served:  # fmt: skip
    if not (_usable(grad, indices, rows) and mode in range(3) and grad.dim() == 2):
        return None
    if by_frequency and mode != BAG_MAX:
        return None
    terms = indices.numel()
    if bag_of.shape != (terms,) or bag_of.dtype not in INDEX_TYPES or bag_of.device != grad.device:
        return None
    weights = per_sample_weights
    if weights is not None:
        if mode != BAG_SUM or weights.shape != (terms,) or (weights.dtype, weights.device) != (grad.dtype, grad.device):
            return None
    elif mode == BAG_MEAN:
        weights = bag_size.clamp(min=1).to(accumulator(grad.dtype)).reciprocal().index_select(0, bag_of)
    bag_of, chosen = bag_of.contiguous(), None
    if mode == BAG_MAX:
        if not _usable(grad, maxima, rows) or maxima.shape != grad.shape:
            return None
        if terms and grad.numel():
            offsets = backend.pick(count_below, grad)(bag_of, 0, len(grad) + 1)
            chosen = backend.pick(maxima_reference.first_holders, grad)(
                maxima.contiguous(), indices.reshape(-1), offsets
            )
    weights = None if weights is None else weights.unsqueeze(0)
    return _table_gradient(grad, indices, rows, padding, False, bag_of, weights, chosen), "segment"


@torch.library.custom_op("samebits::embedding_backward", mutates_args=())
def _gradient_op(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    usage.count("embedding_backward", "segment")
    return _table_gradient(grad, indices, rows, padding, by_frequency)


@_gradient_op.register_fake
def _(grad: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    return grad.new_empty(rows, grad.size(1))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, indices, _, ctx.padding, ctx.by_frequency = inputs
    ctx.save_for_backward(indices)


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    if ctx.by_frequency:
        counts = indices.new_zeros(grad.size(0)).index_add_(0, indices, torch.ones_like(indices))
        grad = grad / counts.clamp(min=1).unsqueeze(1)
    return index_select(grad, 0, indices).masked_fill((indices == ctx.padding).unsqueeze(1), 0), None, None, None, None


_gradient = custom_ops.served(_gradient_op, _second_backward, _remember)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.options = (weight.size(0), padding, by_frequency)
        return F.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        indices = ctx.saved_tensors[0].reshape(-1)
        return _gradient(grad.reshape(indices.size(0), grad.size(-1)), indices, *ctx.options), None, None, None


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.embedding`. A row's gradient is added in index order, in chunks."""
    rows = weight.size(0) if weight.dim() == 2 else 0
    if sparse or weight.dtype not in FLOATS or not -rows <= (padding_idx or 0) < rows:
        # A sparse gradient adds nothing up, and PyTorch refuses the rest.
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input.contiguous(), max_norm, norm_type)
    padding = -1 if padding_idx is None else padding_idx % rows
    return cast(Tensor, _Embedding.apply(weight, input, padding, scale_grad_by_freq))


@torch.library.custom_op("samebits::embedding_shard_backward", mutates_args=())
def _shard_gradient_op(grad: Tensor, places: Tensor, rows: int) -> Tensor:
    """The place `rows` sorts last and joins no segment, so the gradient of another shard's token is never read."""
    usage.count("embedding_backward", "shard")
    out = grad.new_empty(1, rows, grad.size(1))
    if not grad.numel():
        return out[0].zero_()
    backend.pick(segment_reduce, grad)(out, grad.unsqueeze(0), group(places, rows), "sum", "zero")
    return out[0]


@_shard_gradient_op.register_fake
def _(grad: Tensor, places: Tensor, rows: int) -> Tensor:
    return grad.new_empty(rows, grad.size(1))


def _remember_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _second_shard_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return embedding_shard(ctx.saved_tensors[0], grad, 0), None, None


_shard_gradient = custom_ops.served(_shard_gradient_op, _second_shard_backward, _remember_places)


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, places: Tensor, padding: int | None) -> Tensor:
        ctx.rows = rows = weight.size(0)
        near = places.clamp(0, rows - 1)
        foreign = near != places
        silent = foreign if padding is None else foreign | (places == padding)
        ctx.save_for_backward(near.to(torch.int32 if rows < 2**31 - 1 else torch.int64).masked_fill(silent, rows))
        # Adding -0 changes no value, not even -0.
        return F.embedding(near, weight).masked_fill_(foreign.unsqueeze(-1), -0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        places = ctx.saved_tensors[0].reshape(-1)
        return _shard_gradient(grad.reshape(places.size(0), grad.size(-1)), places, ctx.rows), None, None


def embedding_shard(input: Tensor, weight: Tensor, start: int, *, padding_idx: int | None = None) -> Tensor:
    """`embedding` for the rows from `start` of a larger table. Any other token gives zeros, and costs no backward work.

    The shards' outputs add up to the whole table's, and each gradient has the bits of its rows of the whole table's.
    `padding_idx` counts from the start of the whole table.
    """
    if weight.dtype not in FLOATS or input.dtype not in INDEX_TYPES:
        raise TypeError(f"Got a {weight.dtype} weight and {input.dtype} tokens. Give floats, and int64 or int32.")
    if weight.dim() != 2 or not weight.size(0):
        raise ValueError(f"The weight has the shape {list(weight.shape)}. Give [rows, features], with a row or more.")
    if start < 0 or (padding_idx or 0) < 0:
        raise ValueError(f"start is {start} and padding_idx {padding_idx}. Count both from the whole table's row 0.")
    padding = None if padding_idx is None else padding_idx - start
    return cast(Tensor, _Shard.apply(weight, input.long() - start, padding))
