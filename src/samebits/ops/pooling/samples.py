"""Samples of resizing, pooling and padding."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Axis, Call, backward, forward
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from samebits.ops._core.samples import (
    Sample,
    about,
    any_shape,
    by_row,
    full_size,
    probed,
    racing,
    small,
    timed,
    typical,
    upto,
)


def _window(draw: Draw, /, op: Any, shape: Sequence[int], *args: Any, last: bool = False, **options: Any) -> Call:
    """`op(x, *args, **options)` and its gradient, with the channels last in memory if `last`."""
    kind = {key: options.pop(key) for key in ("dtype", "special") if key in options}
    x, upstream = draw.ranked(*draw.planes(shape), **kind), draw.upstream(**kind)

    def laid_out(x: Tensor) -> Tensor:
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x

    return backward(lambda x: op(x, *args, **options), laid_out(x), upstream=lambda y: laid_out(upstream(y)))


def _resize(draw: Draw, /, mode: str, shape: Sequence[int], *size: int, **options: Any) -> Call:
    """To `size`, or else by a factor of 2.5."""
    return _window(draw, F.interpolate, shape, size or None, None if size else 2.5, mode, **options)


def _pad(draw: Draw, /, mode: str, shape: Sequence[int], pads: Sequence[int], **kind: Any) -> Call:
    return _window(draw, F.pad, shape, pads, mode, **kind)


def _fractional(x: Tensor, shift: float, **options: Any) -> Any:
    pool, shifts = getattr(F, f"fractional_max_pool{x.dim() - 2}d"), x.new_full((*x.shape[:2], x.dim() - 2), shift)
    return pool(x, 3, _random_samples=shifts, **options)


def _drawn_shifts(draw: Draw) -> Call:
    x = draw.ranked(2, 3, 9, 12)
    pool = partial(F.fractional_max_pool2d, _random_samples=draw.index(2, 3, 2, size=8).to(x.dtype) / 8)
    return backward(pool, x, 3, (7, 5), upstream=draw.upstream())


def _unpool(draw: Draw, /, shape: Sequence[int], size: Sequence[int], by_planes: bool = False, **kind: Any) -> Call:
    def unpool(x: Tensor, index: Tensor) -> Any:
        # Lets a few planes stand for many, since the interpreter takes long over each. No bit depends on this.
        few = mock.patch("samebits.ops.pooling.kernels.maxima._FEWEST_PLANES", 1)
        with few if by_planes and find_spec("triton") else nullcontext():
            return torch.ops.aten.max_unpool2d(x, index, size)

    return forward(unpool, draw.values(*shape, **kind), draw.index(*shape, size=size[0] * size[1]))


def _crowded_unpool(draw: Draw) -> Call:
    shape = draw.planes((8, 16, 64, 64))
    return forward(F.max_unpool2d, draw.values(*shape), draw.index(*shape, size=999, skewed=False), 2)


def _pooled_unpool(draw: Draw) -> Call:
    pooled, where = F.max_pool2d(draw.values(*draw.planes((16, 64, 129, 129))), 3, 2, return_indices=True)
    # With noise, so that it matters which of two writes to one place wins.
    return forward(F.max_unpool2d, pooled + torch.randn_like(pooled), where, (3, 3), (2, 2))


def _ordered_windows(x: Tensor) -> object:
    return F.max_pool2d(x, 3, 1), F.avg_pool2d(x, 3, 2), F.unfold(x, 3, stride=2), F.interpolate(x, scale_factor=1.5)


_IMAGE = upto(3), about(4), upto(24), upto(24)
_LINES, _PLANES, _VOLUMES = (1, 2912, 37), (1, 224, 13, 37), (1, 32, 7, 13, 37)
_ADAPTIVE = F.adaptive_avg_pool2d, (2, 3, 7, 5), (3, 4)
_AVERAGE = F.avg_pool3d, (1, 2, 4, 5, 6), (3, 2, 3), (2, 3, 2), 1

SAMPLES: dict[str, list[Sample]] = {
    "interpolate_backward": [
        small("gather: linear up", _resize, "linear", (3, 3, 7), 19),
        small("gather: linear to one, corners", _resize, "linear", (1, 2, 5), 1, align_corners=True, dtype=F64),
        typical("gather: bilinear bf16", _resize, "bilinear", (2, 5, 4, 6), 10, 3, dtype=BF16),
        small("gather: bilinear last special", _resize, "bilinear", (1, 5, 4, 3), 8, 12, last=True, special=400),
        small("gather: trilinear, one axis kept", _resize, "trilinear", (1, 2, 3, 4, 5), 3, 8, 9, align_corners=True),
        small("gather: bicubic", _resize, "bicubic", (1, 2, 2, 9), 5, 4),
        small("gather: bilinear antialiased", _resize, "bilinear", (1, 2, 14, 3), 4, 8, antialias=True),
        typical("gather: bicubic antialiased", _resize, "bicubic", (1, 2, 3, 10), 6, 4, antialias=True),
        any_shape("bilinear", _resize, "bilinear", _IMAGE, upto(30), upto(30)),
        any_shape("bicubic antialiased", _resize, "bicubic", _IMAGE, upto(30), upto(30), antialias=True),
        racing("linear", _resize, "linear", (8, 64, 1001)),
        *(racing(mode, _resize, mode, (4, 33, 61, 67)) for mode in ("bilinear", "bicubic")),
        full_size("channels last", _resize, "bilinear", (4, 33, 61, 67), last=True),
        probed("bilinear antialiased", _resize, "bilinear", _PLANES, antialias=True),
        racing("bicubic antialiased", _resize, "bicubic", (4, 33, 61, 67), antialias=True),
        racing("trilinear", _resize, "trilinear", (2, 9, 17, 19, 23)),
        timed("interpolate linear bwd", _resize, "linear", (32, 256, 1024)),
        *(timed(f"interpolate {mode} bwd", _resize, mode, (16, 128, 64, 64)) for mode in ("bilinear", "bicubic")),
        timed("interpolate bilinear antialias bwd", _resize, "bilinear", (16, 128, 64, 64), antialias=True),
        timed("interpolate trilinear bwd", _resize, "trilinear", (2, 32, 32, 32, 32)),
    ],
    "adaptive_avg_pool_backward": [
        small("gather: adaptive average f16 last", _window, *_ADAPTIVE, last=True, dtype=F16),
        small("gather: adaptive average 3d, growing", _window, F.adaptive_avg_pool3d, (2, 2, 3, 5), (9, 7, 3)),
        any_shape("2d", _window, F.adaptive_avg_pool2d, _IMAGE, (5, 7)),
        probed("2d", _window, F.adaptive_avg_pool2d, _PLANES, (30, 50)),
        racing("3d", _window, F.adaptive_avg_pool3d, (4, 32, 20, 21, 22), 9),
        timed("adaptive_avg_pool2d bwd", _window, F.adaptive_avg_pool2d, (16, 512, 65, 65), 6),
        timed("adaptive_avg_pool3d bwd", _window, F.adaptive_avg_pool3d, (4, 64, 33, 33, 33), 5),
    ],
    "avg_pool3d_backward": [
        typical("gather: average 3d", _window, *_AVERAGE, count_include_pad=False),
        small("gather: average 3d with padding", _window, *_AVERAGE, ceil_mode=True),
        small("gather: average 3d by a divisor", _window, *_AVERAGE, divisor_override=-7),
        any_shape("strided", _window, F.avg_pool3d, (*_IMAGE[:2], *[upto(9, 3)] * 3), 3, 2, 1),
        racing("strided", _window, F.avg_pool3d, (4, 16, 33, 34, 35), 3, 2, 1),
        timed("avg_pool3d bwd", _window, F.avg_pool3d, (4, 32, 64, 64, 64), 3, 2, 1),
    ],
    "pad_backward": [
        small("gather: reflect 1d complex", _pad, "reflect", (2, 5), (4, 3), dtype=C64),
        small("gather: reflect 3d cropped", _pad, "reflect", (3, 3, 3, 4, 3), (1, 2, -1, 3, 2, -1)),
        small("gather: replicate 2d", _pad, "replicate", (1, 2, 1, 6), (-2, 5, 2, 1), special=60),
        any_shape("reflect", _pad, "reflect", (*_IMAGE[:2], upto(24, 3), upto(24, 3)), (1, 2, 2, 1)),
        *(
            probed(f"{mode} {rank}d", _pad, mode, shape, (6, 6) * rank)
            for mode in ("reflect", "replicate")
            for rank, shape in enumerate((_LINES, _PLANES, _VOLUMES), 1)
        ),
        full_size("reflect", _pad, "reflect", (4, 16, 21, 22, 23), (9,) * 6),
        full_size("replicate", _pad, "replicate", (8, 64, 65, 67), (9,) * 4),
        timed("reflection_pad1d bwd", _pad, "reflect", (32, 256, 4096), (3, 3)),
        timed("reflection_pad2d bwd", _pad, "reflect", (16, 64, 128, 128), (3,) * 4),
        timed("reflection_pad3d bwd", _pad, "reflect", (4, 16, 64, 64, 64), (1,) * 6),
        timed("replication_pad2d bwd", _pad, "replicate", (16, 64, 128, 128), (3,) * 4),
    ],
    "adaptive_max_pool_backward": [
        typical("gather: adaptive max bf16", _window, F.adaptive_max_pool2d, (2, 3, 9, 4), (5, 9), dtype=BF16),
        small("gather: adaptive max last", _window, F.adaptive_max_pool2d, (2, 3, 23, 25), (20, 19), last=True),
        small("gather: adaptive max 3d", _window, F.adaptive_max_pool3d, (2, 7, 6, 5), (4, 3, 3)),
        any_shape("2d", _window, F.adaptive_max_pool2d, _IMAGE, (5, 7)),
        probed("2d", _window, F.adaptive_max_pool2d, _PLANES, (30, 50)),
        racing("3d", _window, F.adaptive_max_pool3d, (4, 32, 33, 33, 33), 20),
        timed("adaptive_max_pool2d bwd", _window, F.adaptive_max_pool2d, (16, 256, 65, 65), 40),
        timed("adaptive_max_pool3d bwd", _window, F.adaptive_max_pool3d, (8, 64, 33, 33, 33), 20),
    ],
    "max_pool3d_backward": [
        typical("gather: max 3d", _window, F.max_pool3d, (2, 2, 5, 6, 7), 3, 2, 1, special=90),
        small("gather: max 3d last, dilated", _window, F.max_pool3d, (1, 3, 5, 5, 4), 2, 1, 0, 2, last=True),
        small("small: max 3d, wide windows", _window, F.max_pool3d, (1, 2, 6, 6, 6), 5, 1, 2, last=True),
        any_shape("strided", _window, F.max_pool3d, (*_IMAGE[:2], *[upto(9)] * 3), 3, 2, 1),
        racing("strided", _window, F.max_pool3d, (4, 16, 33, 34, 35), 3, 2, 1),
        timed("max_pool3d bwd", _window, F.max_pool3d, (4, 32, 64, 64, 64), 3, 2, 1),
    ],
    "fractional_max_pool_backward": [
        small("gather: fractional max", _drawn_shifts),
        any_shape("2d", _window, _fractional, (*_IMAGE[:2], upto(24, 8), upto(24, 8)), 0.37, output_ratio=(0.7, 0.7)),
        racing("2d", _window, _fractional, (8, 64, 65, 67), 0.37, output_size=50),
        probed("3d", _window, _fractional, _VOLUMES, 0.37, output_size=(4, 9, 30)),
        timed("fractional_max_pool2d bwd", _window, _fractional, (16, 128, 64, 64), 0.5, output_size=40),
    ],
    "max_unpool": [
        small("last_write: unpool", _unpool, (2, 3, 6, 7), (4, 5)),
        typical("last_write: unpool by planes", _unpool, (1, 2, 35, 37), (60, 70), by_planes=True),
        small("last_write: unpool by planes bf16", _unpool, (1, 2, 35, 37), (60, 70), by_planes=True, dtype=BF16),
        any_shape("by planes", _unpool, _IMAGE, (upto(48, 2), upto(48, 2)), by_planes=True),
        racing("2d", _crowded_unpool),
        timed("max_unpool2d", _pooled_unpool),
    ],
    "window_backward": [probed("2d", _window, _ordered_windows, (16, 16, 33, 33))],
}


def _forward(draw: Draw, /, op: Any, shape: Sequence[int], *args: Any, **options: Any) -> Call:
    """With the channels last in memory."""
    x = draw.between(-1, 1, shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return forward(lambda x: op(x, *args, **options), x, rows=Axis((0,), 0))


BATCHES: dict[str, list[Sample]] = {
    "interpolate": [
        small("bicubic", _forward, F.interpolate, (2, 3, 5, 6), (8, 12), mode="bicubic"),
        by_row("bilinear", _forward, F.interpolate, (5, 19, 15, 17), (70, 80), mode="bilinear"),
        by_row("trilinear", _forward, F.interpolate, (5, 4, 3, 4, 5), (5, 7, 9), mode="trilinear"),
    ],
    "adaptive_avg_pool": [
        small("channels_first: 2d", _forward, F.adaptive_avg_pool2d, (2, 3, 7, 9), 3),
        by_row("channels_first: 2d", _forward, F.adaptive_avg_pool2d, (5, 19, 15, 17), 3),
    ],
}


def _trained(draw: Draw, /, op: Any, shape: Sequence[int], *args: Any, dtype: Any = F32, **options: Any) -> Call:
    """The result and the gradient, of an input with ties."""
    x = (draw.ranked(*shape, dtype=dtype) / 8).floor() if "max" in op.__name__ else draw.values(*shape, dtype=dtype)
    upstream = draw.upstream(dtype=dtype)
    return backward(lambda x: op(x, *args, **options), x, upstream=upstream, with_result=True, signed_zeros=False)


HARDWARE: dict[str, list[Sample]] = {
    "max_pool": [
        small("gather: 3x3 by two", _trained, F.max_pool2d, (1, 2, 7, 8), 3, 2, 1),
        typical("ordered: channels last", _forward, F.max_pool2d, (2, 3, 5, 6), 3, 2, 1),
        any_shape("3x3 by two", _forward, F.max_pool2d, _IMAGE, 3, 2, 1),
        by_row("ordered: adaptive", _forward, F.adaptive_max_pool2d, (5, 3, 7, 9), 4),
    ],
    "avg_pool": [
        small("gather: padded bf16", _trained, F.avg_pool2d, (1, 2, 7, 8), 3, 2, 1, True, False, dtype=BF16),
        by_row("ordered: adaptive", _forward, F.adaptive_avg_pool2d, (5, 19, 7, 9), 4),
    ],
    "interpolate": [
        small("by_axis: antialiased", _trained, F.interpolate, (1, 2, 8, 4), (2, 8), mode="bicubic", antialias=True),
        small("nearest: uneven", _trained, F.interpolate, (1, 2, 5, 7), (8, 3)),
        typical("by_axis: bilinear", _forward, F.interpolate, (1, 3, 4, 6), (8, 12), mode="bilinear"),
        any_shape("bilinear", _forward, F.interpolate, _IMAGE, (49, 50), mode="bilinear"),
        by_row("by_axis: bicubic", _forward, F.interpolate, (5, 3, 5, 7), (9, 4), mode="bicubic"),
    ],
    "pad_backward": [small("gather: reflect", _trained, F.pad, (1, 2, 4, 5), (3, 4, 2, -1), "reflect")],
}
