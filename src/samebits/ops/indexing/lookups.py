"""Embeddings and bags across hardware. A bag adds its rows in one chain, and a table's gradient adds in chunks."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.grouping import owners
from samebits.ops._core.reference.chain import chain_reduce
from samebits.ops._core.reference.order import Reduce, Segments, accumulator
from samebits.ops._core.reference.terms import count_below
from samebits.ops._core.registry import Served, implements
from samebits.ops.indexing.embeddings import BAG_MAX, BAG_MEAN, BAG_SUM
from samebits.ops.indexing.reference.tables import add_rows

_TABLES: dict[str, Any] = {"name": "embedding", "across": "hardware", "devices": ("CUDA", "CPU")}
_BAGS: dict[str, Any] = _TABLES | {"name": "embedding_bag", "all_forms": False, "planned": False}
_REDUCTIONS: dict[int, Reduce] = {BAG_SUM: "sum", BAG_MEAN: "mean", BAG_MAX: "amax"}


def _can_look_up(floats: Tensor, *indices: Tensor) -> bool:
    return floats.dtype in FLOATS and all(x.dtype in INDEX_TYPES and x.device == floats.device for x in indices)


def _table_gradient(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool,
    source: Tensor | None = None, weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = grad.new_empty(rows, grad.size(1))
    if not out.numel() or not indices.numel():
        return out.zero_()
    backend.pick(add_rows, grad)(out, indices.contiguous(), grad, by_frequency, source, weights)
    if 0 <= padding < rows:
        out[padding].zero_()
    return out


@implements("embedding_dense_backward", **_TABLES)
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Served:
    if not (_can_look_up(grad, indices) and grad.dim() and grad.numel() == indices.numel() * grad.size(-1)):
        return None
    lines = grad.reshape(indices.numel(), grad.size(-1))
    return _table_gradient(lines, indices, rows, padding, by_frequency), "segment"


@implements("embedding_renorm_", planned=False, **_TABLES)
def renorm_(weight: Tensor, indices: Tensor, most: float, order: float) -> Served:
    if not (weight.dim() == 2 and _can_look_up(weight, indices)):
        return None
    used = indices.flatten().unique().long()
    rows = weight[used].to(accumulator(weight.dtype))
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    scaled = rows * (torch.full_like(norms, most) / (norms + 1e-7))
    weight[used] = torch.where(norms > most, scaled, rows).to(weight.dtype)
    return weight, "renorm"


def _bounds(offsets: Tensor, terms: int, includes_last: bool) -> Tensor | None:
    """Where each bag starts, and the last ends. None for bad offsets on a CPU. As in PyTorch, a GPU doesn't wait."""
    bounds = offsets.contiguous() if includes_last else torch.cat([offsets, offsets.new_full((1,), terms)])
    if not len(bounds):
        return None
    if bounds.is_cpu and len(bounds) > 1 and (bounds[0] != 0 or bounds[-1] > terms or (bounds.diff() < 0).any()):
        return None
    return bounds


@implements("_embedding_bag", **_BAGS)
@implements("_embedding_bag_forward_only", **_BAGS)
def embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = BAG_SUM,
    sparse: bool = False, scales: Tensor | None = None, includes_last: bool = False, padding: int = -1,
) -> Served:  # fmt: skip
    """Also returns the bag of each index that is in one, the bags' sizes, and the rows that gave the maxima."""
    if not (_can_look_up(weight, indices, offsets) and weight.dim() == 2 and indices.dim() == offsets.dim() == 1):
        return None
    if scales is not None and (mode, scales.shape, scales.dtype) != (BAG_SUM, indices.shape, weight.dtype):
        return None
    if mode not in _REDUCTIONS or (scales is not None and scales.device != weight.device):
        return None
    if (bounds := _bounds(offsets, len(indices), includes_last)) is None:
        return None
    bags = len(bounds) - 1
    indices = indices[: int(bounds[-1]) if includes_last else len(indices) * bool(bags)].contiguous()
    bag_of = _bag_of(bounds, len(indices))
    segments = Segments(bounds, len(indices))
    if padding >= 0 and len(indices):
        kept = (indices != padding).nonzero().view(-1)
        bounds = backend.pick(count_below, weight, len(kept) > 0)(bag_of[kept], 0, bags + 1)
        segments = Segments(bounds, len(kept), kept)
    out = weight.new_zeros(bags, weight.size(1))
    if out.numel() and segments.terms:
        factors = None if scales is None else scales[None]
        backend.pick(chain_reduce, weight)(
            out[None], weight[None], segments, _REDUCTIONS[mode], "exclude", indices, factors
        )  # fmt: skip
    winners = _winners(out, weight, indices, bag_of, padding) if mode == BAG_MAX else bag_of.new_empty(0)
    return (out, bag_of, bounds.diff().long(), winners), "chain"


def _winners(maxima: Tensor, weight: Tensor, indices: Tensor, bag_of: Tensor, padding: int) -> Tensor:
    """The first row of each bag that holds a column's maximum, or -1 for an empty bag."""
    rows, terms = weight.index_select(0, indices), len(indices)
    holds = ((rows == maxima.index_select(0, bag_of)) | rows.isnan()) & (indices != padding)[:, None]
    places = torch.where(holds, torch.arange(terms, device=rows.device)[:, None], terms)
    first = places.new_full(maxima.shape, terms).scatter_reduce_(0, bag_of[:, None].expand_as(places), places, "amin")
    return torch.cat([indices.long(), first.new_full((1,), -1)])[first]


@implements("_embedding_bag_backward", **_BAGS)
def embedding_bag_backward(
    grad: Tensor, indices: Tensor, offsets: Tensor, bag_of: Tensor, sizes: Tensor, winners: Tensor, rows: int,
    by_frequency: bool, mode: int, sparse: bool, scales: Tensor | None, padding: int = -1,
) -> Served:  # fmt: skip
    if not (_can_look_up(grad, indices) and grad.dim() == 2 and mode in _REDUCTIONS):
        return None
    if mode == BAG_MAX:
        total = grad.new_zeros(rows, grad.size(1))
        return total.scatter_add_(0, winners.clamp(min=0), grad.masked_fill(sizes[:, None] == 0, 0)), "chain"
    indices, bag_of = _in_bags(indices, offsets, bag_of, len(grad))
    if mode == BAG_MEAN:
        scales = sizes.clamp(min=1).to(accumulator(grad.dtype)).reciprocal().index_select(0, bag_of)
    scales = None if scales is None else scales[: len(indices)].contiguous()
    if not sparse:
        return _table_gradient(grad, indices, rows, padding, by_frequency, bag_of, scales), "segment"
    terms = grad.index_select(0, bag_of)
    terms = terms if scales is None else (terms * scales[:, None]).to(grad.dtype)
    return torch.ops.aten.embedding_sparse_backward(terms, indices, rows, padding, by_frequency), "sparse"


@implements("_embedding_bag_per_sample_weights_backward", **_BAGS)
def scales_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bag_of: Tensor, mode: int, padding: int = -1
) -> Served:
    if not (_can_look_up(grad, indices) and grad.dim() == weight.dim() == 2 and mode == BAG_SUM):
        return None
    used, bag_of = _in_bags(indices, offsets, bag_of, len(grad))
    dtype = accumulator(grad.dtype)
    dots = (grad.index_select(0, bag_of).to(dtype) * weight.index_select(0, used).to(dtype)).sum(1)
    out = grad.new_zeros(len(indices))
    out[: len(used)] = dots.masked_fill(used == padding, 0)
    return out, "dots"


def _in_bags(indices: Tensor, offsets: Tensor, bag_of: Tensor, bags: int) -> tuple[Tensor, Tensor]:
    """The indices that are in a bag, and their bags. A forward pass outside this level may not have listed those."""
    if not len(bag_of) and bags:
        bounds = torch.cat([offsets, offsets.new_full((1,), len(indices))])[: bags + 1]
        bag_of = _bag_of(bounds, int(bounds[-1]))
    return indices[: len(bag_of)], bag_of.contiguous()


def _bag_of(bounds: Tensor, terms: int) -> Tensor:
    return owners(bounds, terms).long() if terms else bounds.new_empty(0, dtype=torch.int64)
