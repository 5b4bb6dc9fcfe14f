"""The steps of a mixture of experts. Their float64 forms are plain PyTorch."""

import torch

from samebits import ops
from tests.cases.base import BF16, F16, F32, F64, case


def gradients(fn, upstream, *inputs):
    """The result, then each input's gradient."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = fn(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, upstream)


def joined(tensors):
    return torch.cat([x.flatten() for x in tensors])


def permute(x, experts, count):
    ids, order = experts.flatten().sort(stable=True)
    return x.index_select(0, order // experts.size(1)).masked_fill(ids[:, None] == count, 0)


def unpermute(rows, experts, count, weights=None):
    ids, order = experts.flatten().sort(stable=True)
    rows = rows.masked_fill(ids[:, None] == count, 0)
    if weights is not None:
        rows = rows * weights.masked_fill(experts == count, 0).flatten()[order, None]
    return rows.new_zeros(len(experts), rows.size(1)).index_add(0, order // experts.size(1), rows)


def multiply(x, weight, offsets):
    *groups, rest = x.tensor_split(offsets.tolist())
    products = [rows @ each for rows, each in zip(groups, weight, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.size(2))])


@case("topk bf16", "topk/passes", sample=True, dtype=BF16, width=256, k=8)
@case("topk odd", "topk/passes", dtype=F32, width=37, k=5)
@case("topk f64", "topk/passes", dtype=F64, width=6, k=6)
def _(draw, dtype, width, k):
    x = draw.values(2, 9, width, dtype=dtype, special=60).round()
    values, indices = x.sort(descending=True, stable=True) if draw.wide else x.topk(k)
    return joined([values[..., :k], indices[..., :k].to(values.dtype)])


@case("routing_map", "routing_map/dense", sample=True)
def _(draw):
    weights, experts = draw.values(35, 3, dtype=BF16, special=60), draw.index(35, 41, size=2**20).argsort(stable=True)
    if draw.wide:
        dense, taken = (weights.new_zeros(35, 41).scatter(1, experts[:, :3], x)[:, :40] for x in (weights, 1))
    else:
        dense, taken = ops.routing_map(weights, experts[:, :3], 40)
    return joined([dense, taken.to(dense.dtype)])


@case("permute_tokens", "permute_tokens/spread", sample=True)
def _(draw):
    experts, x, upstream = draw.index(7, 3, size=6), draw.values(7, 40, dtype=BF16), draw.values(21, 40, dtype=BF16)
    if draw.wide:
        return joined(gradients(lambda x: permute(x, experts, 5), upstream, x))
    return joined(gradients(lambda x: ops.permute_tokens(x, ops.TokenPlan(experts, 5)), upstream, x))


@case("unpermute_tokens bf16", "unpermute_tokens/collect", sample=True, dtype=BF16, k=8, width=264)
@case("unpermute_tokens odd", "unpermute_tokens/spread", dtype=F32, k=11, width=515)
def _(draw, dtype, k, width):
    experts = draw.index(3, k, size=6)

    def combine(rows, weights):
        if draw.wide:
            return unpermute(rows, experts, 5, weights)
        return ops.unpermute_tokens(rows, ops.TokenPlan(experts, 5), weights)

    shapes = (3, width), (3 * k, width), (3, k)
    # Adding zero makes -0 positive: the sign of a dropped choice's zeros is not PyTorch's to define.
    return joined(gradients(combine, *(draw.values(*shape, dtype=dtype) for shape in shapes))) + 0


@case("grouped_mm", "grouped_mm/tiles", portable=False, sample=True)
def _(draw):
    offsets = torch.tensor([0, 131, 131, 140], device=draw.device)
    op = multiply if draw.wide else ops.grouped_mm
    tensors = (draw.values(*shape, dtype=F16) for shape in ((143, 24), (143, 72), (4, 24, 72)))
    return joined(gradients(lambda x, weight: op(x, weight.mT, offsets), *tensors)) + 0
