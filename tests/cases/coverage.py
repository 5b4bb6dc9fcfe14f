"""Resizing, pooling, padding, scans, statistics and losses."""

from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import torch
import torch.nn.functional as F

from tests.cases.base import BF16, C64, F16, F32, F64, aten, case


def gradient(draw, fn, shape, last=False, **kind):
    """The input only picks the maxima, so its values are whole numbers that every dtype holds."""
    x = draw.index(*shape, size=200, skewed=False).to(draw.values(1, **kind).dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    out = fn(x.requires_grad_())
    upstream = draw.values(*out.shape, **kind)
    return torch.autograd.grad(out, x, upstream.movedim(1, -1).contiguous().movedim(-1, 1) if last else upstream)[0]


RESIZE = "interpolate_backward/gather"


@case("linear up", RESIZE, shape=(3, 3, 7), size=[19], mode="linear")
@case("linear to one, corners", RESIZE, shape=(1, 2, 5), size=[1], mode="linear", align_corners=True, dtype=F64)
@case("bilinear bf16", RESIZE, sample=True, shape=(2, 5, 4, 6), size=[10, 3], mode="bilinear", dtype=BF16)
@case("bilinear last special", RESIZE, shape=(1, 5, 4, 3), size=[8, 12], mode="bilinear", last=True, special=400)
@case("trilinear, one axis kept", RESIZE, shape=(1, 2, 3, 4, 5), size=[3, 8, 9], mode="trilinear", align_corners=True)
@case("bicubic", RESIZE, shape=(1, 2, 2, 9), size=[5, 4], mode="bicubic")
@case("bilinear antialiased", RESIZE, shape=(1, 2, 14, 3), size=[4, 8], mode="bilinear", antialias=True)
@case("bicubic antialiased", RESIZE, sample=True, shape=(1, 2, 3, 10), size=[6, 4], mode="bicubic", antialias=True)
def _(draw, shape, size, mode, align_corners=False, antialias=False, **kind):
    options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    return gradient(draw, lambda x: F.interpolate(x, size, **options), shape, **kind)


@case("reflect 1d complex", "pad_backward/gather", shape=(2, 5), pads=(4, 3), mode="reflect", dtype=C64)
@case("reflect 3d cropped", "pad_backward/gather", shape=(3, 3, 3, 4, 3), pads=(1, 2, -1, 3, 2, -1), mode="reflect")
@case("replicate 2d", "pad_backward/gather", shape=(1, 2, 1, 6), pads=(-2, 5, 2, 1), mode="replicate", special=60)
def _(draw, shape, pads, mode, **kind):
    return gradient(draw, lambda x: F.pad(x, pads, mode), shape, **kind)


@case("adaptive average f16 last", "adaptive_avg_pool_backward/gather", shape=(2, 3, 7, 5), size=(3, 4), last=True)
@case("adaptive average 3d, growing", "adaptive_avg_pool_backward/gather", shape=(2, 2, 3, 5), size=(9, 7, 3))
def _(draw, shape, size, last=False):
    pool = F.adaptive_avg_pool2d if len(size) == 2 else F.adaptive_avg_pool3d
    return gradient(draw, lambda x: pool(x, size), shape, last, **({"dtype": F16} if last else {}))


@case("average 3d", "avg_pool3d_backward/gather", sample=True, count_include_pad=False)
@case("average 3d with padding", "avg_pool3d_backward/gather", ceil_mode=True)
@case("average 3d by a divisor", "avg_pool3d_backward/gather", divisor_override=-7)
def _(draw, **options):
    return gradient(draw, lambda x: F.avg_pool3d(x, (3, 2, 3), (2, 3, 2), 1, **options), (1, 2, 4, 5, 6))


@case("max 3d", "max_pool3d_backward/gather", sample=True, shape=(2, 2, 5, 6, 7), window=(3, 2, 1), special=90)
@case("max 3d last, dilated", "max_pool3d_backward/gather", shape=(1, 3, 5, 5, 4), window=(2, 1, 0, 2), last=True)
@case("max 3d, wide windows", "max_pool3d_backward/small", shape=(1, 2, 6, 6, 6), window=(5, 1, 2), last=True)
def _(draw, shape, window, **kind):
    return gradient(draw, lambda x: F.max_pool3d(x, *window), shape, **kind)


@case(
    "adaptive max bf16", "adaptive_max_pool_backward/gather", sample=True, shape=(2, 3, 9, 4), size=(5, 9), dtype=BF16
)
@case("adaptive max last", "adaptive_max_pool_backward/gather", shape=(2, 3, 23, 25), size=(20, 19), last=True)
@case("adaptive max 3d", "adaptive_max_pool_backward/gather", shape=(2, 7, 6, 5), size=(4, 3, 3))
def _(draw, shape, size, **kind):
    pool = F.adaptive_max_pool2d if len(size) == 2 else F.adaptive_max_pool3d
    return gradient(draw, lambda x: pool(x, size), shape, **kind)


@case("fractional max", "fractional_max_pool_backward/gather")
def _(draw):
    def pool(x):
        return F.fractional_max_pool2d(x, 3, (7, 5), _random_samples=draw.index(2, 3, 2, size=8).to(x.dtype) / 8)

    return gradient(draw, pool, (2, 3, 9, 12))


@case("unpool", "max_unpool/last_write")
def _(draw):
    return aten.max_unpool2d(draw.values(2, 3, 6, 7), draw.index(2, 3, 6, 7, size=20), [4, 5])


def by_planes():
    """Lets a few planes stand for many, since the interpreter takes long over each. No bit depends on this."""
    return mock.patch("samebits.ops.pooling.kernels.maxima._FEWEST_PLANES", 1) if find_spec("triton") else nullcontext()


@case("unpool by planes", "max_unpool/last_write", sample=True)
@case("unpool by planes bf16", "max_unpool/last_write", dtype=BF16)
def _(draw, **kind):
    with by_planes():
        return aten.max_unpool2d(draw.values(1, 2, 35, 37, **kind), draw.index(1, 2, 35, 37, size=4200), [60, 70])


@case("bag max", "embedding_bag_backward/segment", sample=True)
def _(draw):
    indices, offsets = draw.index(40, size=6), torch.tensor([0, 0, 3, 4, 20, 31], device=draw.device)
    return gradient(draw, lambda table: F.embedding_bag(indices, table, offsets, mode="max", padding_idx=3), (6, 5))


@case("running product", "cumprod/scan", sample=True, count=4101)
@case("running product bf16", "cumprod/scan", count=17, dtype=BF16)
def _(draw, count, **kind):
    return draw.values(1, count, near_one=True, **kind).cumprod(1)


@case("running log of sums", "logcumsumexp/scan", portable=False, sample=True, count=4101)
def _(draw, count):
    x = draw.values(count) * 3
    x[:3], x[-2:] = -torch.inf, x.new_tensor([torch.inf, torch.nan])
    return x.logcumsumexp(0)


@case("weighted counts", "bincount/fixed_point", terms=17000)
@case("weighted counts f64", "bincount/small", terms=60, dtype=F64)
def _(draw, terms, **kind):
    return torch.bincount(draw.index(terms, size=40, dtype=torch.uint8), draw.values(terms, **kind), minlength=45)


@case("histogram", "histc/integer", sample=True, bins=48, special=50)
@case("histogram f64, many bins", "histc/integer", bins=1500, dtype=F64)
def _(draw, bins, **kind):
    return torch.histc(draw.values(17000, **kind) * 2, bins, -2.03125, 1)


@case("median", "median/first", op=torch.median)
@case("nanmedian", "median/first", op=torch.nanmedian)
def _(draw, op):
    return op(draw.values(5, 20, 3, special=40), 1).values + 0


@case("median's places, long rows", "median/first", sample=True, op=torch.median, shape=(2, 2050), special=9000)
@case("nanmedian's places bf16", "median/first", op=torch.nanmedian, shape=(9, 4, 5), special=18, dtype=BF16)
def _(draw, op, shape, **kind):
    x = draw.values(*shape, **kind)
    return x.gather(1, op(x, 1, keepdim=True).indices) + 0


@case("spatial nll", "nll_loss2d/sum", sample=True, dtype=F32, weighted=True)
@case("spatial nll f16", "nll_loss2d/sum", dtype=F16, weighted=False)
@case("spatial nll bf16 sum", "nll_loss2d/sum", dtype=BF16, weighted=True, reduction="sum")
@case("spatial nll f64", "nll_loss2d/sum", dtype=F64, weighted=False)
def _(draw, dtype, weighted, reduction="mean"):
    scores, target = -draw.values(2, 5, 19, 37, dtype=dtype).abs(), draw.index(2, 37, 19, size=5).mT
    weight = draw.values(10, dtype=dtype).abs()[::2] if weighted else None
    return F.nll_loss(scores, target, weight, ignore_index=3, reduction=reduction)


@case("ctc", "ctc_loss_backward/small", sample=True, portable=False)
def _(draw):
    scores, targets = (draw.values(7, 3, 4) / 4 - 1).requires_grad_(), draw.index(3, 4, size=3) + 1
    return torch.autograd.grad(F.ctc_loss(scores, targets, [7, 4, 6], [4, 0, 2], zero_infinity=True), scores)[0]
