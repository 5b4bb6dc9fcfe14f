"""Calls that take any shape, and between them reach every kernel.

Each takes a `Draw` and a `Sizes`, and returns one tensor.
"""

import random
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

import samebits
from samebits import ops
from samebits.ops._core import backend
from samebits.ops._core.reference.columns import column_sum
from tests.cases.base import BF16, F16
from tests.cases.coverage import by_planes
from tests.cases.sampling import between, boxes

CALLS = {}


class Sizes:
    """Lengths are what changes from step to step: batches, tokens, edges, pixels. Widths belong to the model."""

    def __init__(self, seed, any_width=False, odd=False, scale=1):
        self.random, self.any_width, self.odd, self.scale = random.Random(seed), any_width, odd, scale

    def length(self, most, least=1):
        most = max(round(most * self.scale), least)
        # Evenly half of the time, and else by magnitude, which reaches the short ones.
        even, by_magnitude = self.random.randint(least, most), round(least * (most / least) ** self.random.random())
        return self.random.choice([even, by_magnitude]) | self.odd

    def width(self, usual, multiple=1):
        return multiple * (self.random.randint(1, 2 * usual // multiple) | self.odd) if self.any_width else usual


def call(name, **options):
    def add(fn):
        CALLS[name] = partial(fn, **options)
        return fn

    return add


def joined(tensors):
    return torch.cat([x.flatten().float() for x in tensors])


def both_ways(draw, fn, *inputs):
    result = fn(*(x.requires_grad_() for x in inputs))
    upstream = between(draw, -1, 1, result.numel(), dtype=result.dtype).view(result.shape)
    return joined([result, *torch.autograd.grad(result, inputs, upstream)]).detach()


def image(draw, n, rank=2, least=1, most=24):
    return between(draw, -1, 1, n.length(3), n.width(4), *(n.length(most, least) for _ in range(rank)))


@call("index_add rows", width=24, most=6000)
@call("index_add scalars", width=1, most=40_000)
@call("index_add integers", width=3, most=900, dtype=torch.int64)
def _(draw, n, width, most, **kind):
    terms, size, width = n.length(most), n.length(400), n.width(width)
    out, src = draw.values(size, width, **kind), draw.values(terms, width, **kind)
    return out.index_add_(0, draw.index(terms, size=size), src)


@call("index_add, sorted by us")
def _(draw, n):
    terms, size = 4096 + n.length(4000), n.length(3000)
    return draw.values(size, 2, dtype=torch.float64).index_add_(
        0, draw.index(terms, size=size), draw.values(terms, 2, dtype=torch.float64)
    )


@call("scatter_add", op=torch.scatter_add)
@call("scatter amax", op=partial(torch.scatter_reduce, reduce="amax"))
@call("scatter", op=torch.scatter)
def _(draw, n, op):
    shape, size = (n.length(5), n.length(1500), n.width(3)), n.length(60)
    return op(draw.values(shape[0], size, shape[2]), 1, draw.index(*shape, size=size), draw.values(*shape))


@call("index_put")
def _(draw, n):
    rows, columns, terms, width = n.length(30), n.length(30), n.length(900), n.width(5)
    indices = draw.index(terms, size=rows), draw.index(terms, size=columns)
    return draw.values(rows, columns, width).index_put_(indices, draw.values(terms, width), accumulate=True)


@call("index_select")
def _(draw, n):
    size = n.length(90)
    return draw.values(size, n.width(4)).index_select(0, draw.index(2**17 + n.length(999), size=size))


@call("embedding")
def _(draw, n):
    tokens = draw.index(n.length(5), n.length(300), size=99)
    return both_ways(draw, lambda table: F.embedding(tokens, table), draw.values(99, n.width(24)))


@call("embedding_bag max")
def _(draw, n):
    tokens = draw.index(n.length(40), n.length(9), size=30)
    return both_ways(draw, lambda table: F.embedding_bag(tokens, table, mode="max"), draw.values(30, n.width(6)))


@call("csr times matrix", width=12)
@call("csr times vector", width=1)
def _(draw, n, width):
    rows, columns = n.length(60), n.length(300)
    return draw.sparse(rows, columns, n.length(3000), "csr") @ draw.values(columns, n.width(width))


@call("bilinear", mode="bilinear")
@call("bicubic antialiased", mode="bicubic", antialias=True)
def _(draw, n, **options):
    size = n.length(30), n.length(30)
    return both_ways(draw, lambda x: F.interpolate(x, size, **options), image(draw, n))


@call("reflect", op=partial(F.pad, pad=(1, 2, 2, 1), mode="reflect"), least=3)
@call("adaptive average", op=partial(F.adaptive_avg_pool2d, output_size=(5, 7)))
@call("adaptive max", op=partial(F.adaptive_max_pool2d, output_size=(5, 7)))
@call("average 3d", op=partial(F.avg_pool3d, kernel_size=3, stride=2, padding=1), rank=3, least=3, most=9)
@call("max 3d", op=partial(F.max_pool3d, kernel_size=3, stride=2, padding=1), rank=3, most=9)
def _(draw, n, op, **sides):
    return both_ways(draw, op, image(draw, n, **sides))


@call("fractional max")
def _(draw, n):
    x = image(draw, n, least=8)
    shifts = between(draw, 0, 1, *x.shape[:2], 2)
    return both_ways(draw, lambda x: F.fractional_max_pool2d(x, 3, output_ratio=(0.7, 0.7), _random_samples=shifts), x)


@call("unpool")
def _(draw, n):
    x = image(draw, n)
    size = [2 * side for side in x.shape[2:]]
    with by_planes():
        return F.max_unpool2d(x, draw.index(*x.shape, size=size[0] * size[1]), 2, output_size=size)


@call("cumprod")
def _(draw, n):
    return draw.values(n.length(20_000, 2), near_one=True).cumprod(0)


@call("histc")
def _(draw, n):
    return torch.histc(draw.values(n.length(20_000)), n.length(2000), -1, 1)


@call("median")
def _(draw, n):
    return joined(draw.values(n.length(9), n.length(2000)).median(1))


@call("spatial nll")
def _(draw, n):
    x = image(draw, n, most=40)
    return F.nll_loss(x, draw.index(len(x), *x.shape[2:], size=x.size(1)))


@call("ctc")
def _(draw, n):
    batch, letters = n.length(3), n.length(80)
    frames, targets = 2 * letters + n.length(9), draw.index(batch, letters, size=4) + 1
    scores = between(draw, -2, -1, frames, batch, 5)
    return both_ways(draw, lambda x: F.ctc_loss(x, targets, [frames] * batch, [letters] * batch), scores)


@call("grid_sample")
def _(draw, n):
    x = image(draw, n)
    grid = between(draw, -1.2, 1.2, len(x), n.length(12), n.length(12), 2)
    return both_ways(draw, partial(F.grid_sample, align_corners=False), x, grid)


if find_spec("torchvision"):

    @call("roi_align", op="roi_align", sampling_ratio=2)
    @call("roi_align adaptive", op="roi_align")
    @call("roi_pool", op="roi_pool")
    @call("ps_roi_pool", op="ps_roi_pool")
    def _(draw, n, op, **options):
        pool, rois = getattr(import_module("torchvision.ops"), op), boxes(draw, n.length(20), torch.float32)
        x = between(draw, -1, 1, 2, n.width(8, 4), n.length(14), n.length(14))
        return both_ways(draw, lambda x: pool(x, rois, 2, 0.5, **options), x)

    @call("deform_conv2d")
    def _(draw, n):
        x = image(draw, n, most=9)
        offset, weight = between(draw, -1, 1, len(x), 18, *x.shape[2:]), between(draw, -1, 1, 2, x.size(1), 3, 3)
        return both_ways(draw, partial(import_module("torchvision.ops").deform_conv2d, padding=1), x, offset, weight)


@call("experts")
def _(draw, n):
    tokens, count, width = n.length(60), 2 + n.width(6), n.width(24, 8)
    scores, x, weight = (
        draw.values(*shape, dtype=F16) for shape in ((tokens, count), (tokens, width), (count, width, width))
    )
    weights, _ = ops.router_topk(scores, 2)
    experts = draw.index(tokens, count, size=2**20).argsort(stable=True)[:, :2].contiguous()
    plan = ops.TokenPlan(experts, count)

    def layer(x, weight, weights):
        rows = ops.grouped_mm(ops.permute_tokens(x, plan), weight, plan.offsets)
        return ops.unpermute_tokens(rows, plan, weights)

    return joined([both_ways(draw, layer, x, weight, weights), *ops.routing_map(weights, experts, count)])


@call("grouped_mm bf16")
def _(draw, n):
    rows, width = n.length(200, 2), n.width(24, 8)
    offsets = torch.tensor([rows // 2, rows // 2, rows - 1], device=draw.device)
    x, weight = draw.values(rows, width, dtype=BF16), draw.values(3, width, width, dtype=BF16)
    return both_ways(draw, lambda x, weight: ops.grouped_mm(x, weight, offsets), x, weight)


@call("causal_conv1d", packed=False)
@call("causal_conv1d packed", packed=True)
def _(draw, n, packed):
    channels, time = n.width(8), n.length(300)
    x = draw.values(1, time, channels).mT if packed else draw.values(n.length(3), channels, time)
    bounds = torch.tensor([0, time // 3, time], device=draw.device) if packed else None
    convolve = partial(ops.causal_conv1d, activation="silu", cu_seqlens=bounds)
    return both_ways(draw, convolve, x, draw.values(channels, 4), draw.values(channels))


@call("fused_cross_entropy", overwrite=False)
@call("fused_cross_entropy in place", overwrite=True)
def _(draw, n, overwrite):
    rows, classes = n.length(20), n.width(1000)
    target = draw.index(rows, size=classes)
    loss = partial(ops.fused_cross_entropy, target=target, overwrite_logits=overwrite)
    return both_ways(draw, lambda logits: loss(logits * 1), draw.values(rows, classes))


@call("linear_cross_entropy")
def _(draw, n):
    rows, classes, width = n.length(20), n.width(300), n.width(8)
    loss = partial(ops.linear_cross_entropy, target=draw.index(rows, size=classes))
    return both_ways(draw, loss, draw.values(rows, width), draw.values(classes, width))


@call("gated_delta_rule")
def _(draw, n):
    shape, width = (n.length(2), n.length(100), 1), n.width(16, 8)
    q, k, v = (between(draw, -1, 1, *shape, width) for _ in range(3))
    g, beta = between(draw, -0.5, 0, *shape), between(draw, 0, 1, *shape)
    return both_ways(draw, lambda *x: joined(ops.gated_delta_rule(*x, normalize_qk=True)), q, k, v, g, beta)


@call("mamba2_scan")
def _(draw, n):
    shape, width = (n.length(2), n.length(100), 1), n.width(16, 8)
    x, B, C = (between(draw, -1, 1, *shape, width) for _ in range(3))
    dt, A = between(draw, -2, 1, *shape), between(draw, -1, -0.5, 1)
    return both_ways(draw, lambda *x: joined(ops.mamba2_scan(*x, dt_softplus=True)), x, dt, A, B, C)


@call("column_sum")
def _(draw, n):
    rows = draw.values(n.length(9), n.length(5000))
    backend.pick(column_sum, rows)(out := rows.new_empty(rows.size(1)), rows, len(rows))
    return out


@call("digest")
def _(draw, n):
    return torch.tensor(list(bytes.fromhex(samebits.digest(draw.values(n.length(50_000))))))


# Only a GPU reaches the first, and only Hopper or Blackwell the second.
NOT_ON_A_CPU = {"digest._hash_chunks", "grouped._clear_unwritten"}


@cache
def kernel_names():
    """By `Kernel`, as module.function."""
    from samebits.ops._core import kernels
    from samebits.ops._core.kernels.launch import Kernel

    unreached = () if find_spec("torchvision") else ("roi", "roi_gather", "deform")
    paths = sorted(Path(kernels.__file__).parents[2].glob("*/kernels/[a-z]*.py"))
    names = [f"samebits.ops.{path.parts[-3]}.kernels.{path.stem}" for path in paths if path.stem not in unreached]
    found = [x for name in names for x in vars(import_module(name)).values()]
    return {x: f"{x.jit.fn.__module__.rpartition('.')[2]}.{x.jit.fn.__name__}" for x in found if isinstance(x, Kernel)}
