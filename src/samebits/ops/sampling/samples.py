"""Samples of ops that read an image at computed places. Small ones are few, since each is compiled anew."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Axis, Call, backward, forward, needed
from samebits.ops._core.draws import BF16, F16, F32, Draw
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


def _gradients(draw: Draw, fn: Callable[..., Tensor], *args: Tensor, leaves: int, dtype: torch.dtype = F32) -> Call:
    """In a sum of slopes, the sign of a zero depends on their order."""
    return backward(
        fn, *args, leaves=leaves, signed_zeros=False, upstream=lambda y: draw.between(-1, 1, *y.shape, dtype=dtype)
    )


def _lattice(x: Tensor, steps: int) -> Tensor:
    """Places that float32 holds exactly and that avoid pixels, so that float64 picks the same ones."""
    return ((x * steps).floor() + 0.5) / steps


def _grid(draw: Draw, shape: Sequence[int], points: Sequence[int], *modes: Any, dtype: torch.dtype = F32) -> Call:
    """A volume has its channels last in memory."""
    x = draw.between(-1, 1, shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
    x, grid = x if x.dim() == 5 else x.contiguous(), draw.between(-1.5, 1.5, len(x), *points, len(points), dtype=dtype)
    return _gradients(draw, lambda x, grid: F.grid_sample(x, grid, *modes), x, grid, leaves=2, dtype=dtype)


def _uniform_grid(draw: Draw, *shape: int) -> Call:
    x = draw.values(*draw.planes(shape))
    grid = draw.between(-1, 1, len(x), *shape[2:], len(shape) - 2)
    return backward(partial(F.grid_sample, align_corners=False), x, grid, leaves=2)


def _crowded_grid(draw: Draw, /, shape: Sequence[int], side: Any, spread: float = 0.6, **options: Any) -> Call:
    shape, points = draw.planes(shape), [side] * (len(shape) - 2) if isinstance(side, int) else side
    grid = _lattice(draw.values(shape[0], draw.scaled(points[0]), *points[1:], len(points)) * spread, 2048)
    x = draw.values(*shape).contiguous(memory_format=options.pop("layout", torch.contiguous_format))
    options.setdefault("align_corners", False)
    return backward(partial(F.grid_sample, **options), x, grid, leaves=2)


def _pool(op: str, *args: Any, **options: Any) -> Callable[..., Tensor]:
    pool = getattr(needed("torchvision").ops, op)
    return lambda x, boxes: pool(x, boxes, *args, **options)


def _boxes(draw: Draw, /, op: str, count: int, shape: Sequence[int], dtype: torch.dtype = F32, **options: Any) -> Call:
    count, pool = draw.scaled(count), _pool(op, 2, 0.5, **options)
    near, far = draw.between(-3, 6, count, 2, dtype=dtype), draw.between(6, 22, count, 2, dtype=dtype)
    boxes = torch.cat([draw.index(count, 1, size=2, skewed=False).to(near.dtype), near, far], 1)
    return _gradients(draw, pool, draw.between(-1, 1, 2, *shape, dtype=dtype), boxes, leaves=1, dtype=dtype)


def _equal_boxes(draw: Draw, /, op: str, channels: int, **options: Any) -> Call:
    x, count = draw.values(max(round(4 * draw.scale), 1), channels, 64, 64), draw.scaled(512)
    near = draw.between(0, 30, count, 2)
    boxes = torch.cat([draw.index(count, 1, size=len(x), skewed=False), near, near + 20], 1)
    return backward(_pool(op, 7, **options), x, boxes)


def _many_boxes(draw: Draw, /, op: str, shape: Sequence[int], count: int = 300, side: int = 40, **options: Any) -> Call:
    count, pool = draw.scaled(count), _pool(op, options.pop("bins", 7), **options)
    near, extent = ((draw.index(count, 2, size=4 * most - 1, skewed=False) + 1) / 4 for most in (20, side))
    boxes = torch.cat([draw.index(count, 1, size=shape[0], skewed=False), near, near + extent], 1)
    return backward(pool, draw.values(*shape), boxes)


def _deforming(**options: Any) -> Callable[..., Tensor]:
    convolve = needed("torchvision").ops.deform_conv2d
    return lambda x, offset, weight, bias=None, mask=None: convolve(x, offset, weight, bias, mask=mask, **options)


def _strided_deform(draw: Draw) -> Call:
    shapes = (1, 16, 3, 3), (1, 24, 2, 2), (4, 8, 3, 2), (4,), (1, 12, 2, 2)
    inputs = (draw.between(-1, 1, *shape) for shape in shapes)
    return _gradients(draw, _deforming(stride=(2, 1), padding=(1, 0)), *inputs, leaves=5)


def _deform(draw: Draw, shape: Sequence[int], outputs: int) -> Call:
    x = draw.values(*draw.planes(shape))
    offset, weight = draw.values(len(x), 18, *shape[2:]), draw.values(outputs, x.size(1), 3, 3)
    return backward(_deforming(padding=1), x, offset, weight, leaves=3, upstream=draw.upstream())


def _masked_deform(draw: Draw, groups: int, shared: int) -> Call:
    offset = 2 * _lattice(draw.values(4, 18 * shared, 40, 48), 512)
    x, weight, bias = draw.values(4, 64, 40, 48), draw.values(32, 64 // groups, 3, 3), draw.values(32)
    return backward(_deforming(padding=1), x, offset, weight, bias, offset[:, ::2].cos(), leaves=5)


_IMAGE, _MAP, _FULL = (upto(3), about(4), upto(24), upto(24)), (about(8, 4), upto(14), upto(14)), (2, 64, 50, 68)
_ZEROS, _BORDER = ("bilinear", "zeros", False), ("bilinear", "border", True)

# Position-sensitive pooling needs a multiple of as many channels as it has bins.
SAMPLES: dict[str, list[Sample]] = {
    "grid_sample_backward": [
        typical("segment: grid_sample", _grid, (2, 8, 3, 4), (4, 5), *_ZEROS),
        small("segment: grid_sample 3-D bf16", _grid, (2, 8, 2, 3, 2), (2, 3, 2), *_BORDER, dtype=BF16),
        small("segment: grid_sample bicubic", _grid, (2, 8, 3, 2), (2, 4), "bicubic", "reflection", False),
        any_shape("2-D", _grid, _IMAGE, (upto(12), upto(12)), *_ZEROS),
        racing("segment: 2-D", _crowded_grid, (4, 64, 64, 64), 96),
        racing("segment: cuDNN", _crowded_grid, (4, 16, 33, 33), 96, align_corners=True),
        racing("segment: 3-D", _crowded_grid, (2, 16, 32, 32, 32), 40, padding_mode="border"),
        full_size("segment: channels last", _crowded_grid, (4, 70, 32, 32), 96, 1, layout=torch.channels_last),
        full_size("segment: nearest", _crowded_grid, (4, 16, 16, 16), 96, mode="nearest"),
        full_size("segment: bicubic", _crowded_grid, (4, 16, 32, 32), 96, 2, mode="bicubic", padding_mode="reflection"),
        full_size("segment: huge grid", _crowded_grid, (2, 3, 512, 512), 2100),
        full_size("segment: attention", _crowded_grid, (256, 32, 64, 64), (300, 4), 0.2),
        full_size("segment: one place", _crowded_grid, (2, 16, 64, 64), 300, 0),
        timed("grid_sample 2d bwd", _uniform_grid, 16, 64, 128, 128),
        timed("grid_sample 3d bwd", _uniform_grid, 2, 16, 64, 64, 64),
    ],
    "roi_align_backward": [
        typical("segment: roi_align", _boxes, "roi_align", 3, (8, 3, 5), sampling_ratio=2),
        typical("gather: roi_align adaptive", _boxes, "roi_align", 3, (8, 5, 9), aligned=True),
        any_shape("fixed", _boxes, "roi_align", upto(20), _MAP, sampling_ratio=2),
        any_shape("adaptive", _boxes, "roi_align", upto(20), _MAP),
        probed("adaptive", _boxes, "roi_align", 1024, (16, 16, 16)),
        full_size("segment: fixed", _many_boxes, "roi_align", (2, 256, 200, 272), 1000, sampling_ratio=2),
        full_size("segment: one place", _many_boxes, "roi_align", _FULL, spatial_scale=2**-6, sampling_ratio=2),
        full_size("gather: adaptive", _many_boxes, "roi_align", (2, 40, 150, 130), side=140, aligned=True),
        timed("roi_align bwd", _equal_boxes, "roi_align", 256, sampling_ratio=2),
    ],
    "roi_pool_backward": [
        typical("gather: roi_pool", _boxes, "roi_pool", 3, (8, 5, 9)),
        any_shape("boxes", _boxes, "roi_pool", upto(20), _MAP),
        probed("boxes", _boxes, "roi_pool", 1024, (16, 16, 16)),
        full_size("gather: boxes", _many_boxes, "roi_pool", _FULL),
        timed("roi_pool bwd", _equal_boxes, "roi_pool", 256),
    ],
    "ps_roi_align_backward": [
        small("gather: ps_roi_align f16", _boxes, "ps_roi_align", 3, (8, 4, 7), F16),
        probed("boxes", _boxes, "ps_roi_align", 1024, (16, 16, 16)),
        full_size("gather: boxes", _many_boxes, "ps_roi_align", (2, 490, 50, 68), sampling_ratio=2),
        timed("ps_roi_align bwd", _equal_boxes, "ps_roi_align", 490, sampling_ratio=2),
    ],
    "ps_roi_pool_backward": [
        typical("gather: ps_roi_pool f16", _boxes, "ps_roi_pool", 3, (8, 4, 7), F16),
        any_shape("boxes", _boxes, "ps_roi_pool", upto(20), _MAP),
        probed("boxes", _boxes, "ps_roi_pool", 1024, (16, 16, 16)),
        full_size("gather: boxes", _many_boxes, "ps_roi_pool", _FULL, bins=4),
        timed("ps_roi_pool bwd", _equal_boxes, "ps_roi_pool", 490),
    ],
    "deform_conv2d_backward": [
        typical("segment: deform_conv2d", _strided_deform),
        any_shape("padded", _deform, (*_IMAGE[:2], upto(9), upto(9)), 2),
        probed("padded", _deform, (2, 8, 64, 32), 8),
        full_size("segment: masked", _masked_deform, 1, 1),
        full_size("segment: groups", _masked_deform, 2, 4),
        timed("deform_conv2d bwd", _deform, (4, 64, 64, 64), 64),
    ],
}


def _sampled(draw: Draw, mode: str) -> Call:
    x, grid = draw.between(-1, 1, 5, 3, 9, 9), _lattice(draw.between(-1.2, 1.2, 5, 7, 7, 2), 1024)
    # A GPU has a choice only where cuDNN can serve.
    mode, padding = ("bilinear", "zeros") if x.is_cuda or mode == "bilinear" else (mode, "reflection")
    fn = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=True)
    return forward(fn, x, grid, rows=Axis((0, 0), 0))


BATCHES: dict[str, list[Sample]] = {
    "grid_sample": [
        small("channels_first: bilinear", _sampled, "bilinear"),
        by_row("channels_first: bicubic", _sampled, "bicubic"),
    ]
}


def _warped(draw: Draw, images: int, channels: int, side: int, *modes: Any) -> Call:
    x, grid = draw.between(-1, 1, images, channels, 4, 8), _lattice(draw.between(-1.2, 1.2, images, side, 3, 2), 1024)
    return forward(lambda x, grid: F.grid_sample(x, grid, *modes), x, grid, rows=Axis((0, 0), 0), signed_zeros=False)


def _aligned(draw: Draw) -> Call:
    boxes = torch.cat([draw.index(3, 1, size=2), draw.between(-3, 6, 3, 2), draw.between(6, 22, 3, 2)], 1)
    return forward(_pool("roi_align", 2, 0.5, aligned=True), draw.between(-1, 1, 2, 4, 5, 9), boxes)


def _suppressed(draw: Draw) -> Call:
    near = draw.between(0, 9, 30, 2)
    boxes, nms = torch.cat([near, near + draw.between(2, 9, 30, 2)], 1), needed("torchvision").ops.nms
    return forward(lambda boxes, scores: nms(boxes, scores, 0.3), boxes, draw.between(0, 1, 30))


HARDWARE: dict[str, list[Sample]] = {
    "grid_sample": [
        typical("blend: bilinear", _warped, 2, 9, 5, "bilinear", "zeros", True),
        any_shape("bilinear", _warped, upto(3), about(4), upto(40), "bilinear", "zeros", False),
        by_row("blend: bicubic", _warped, 5, 3, 5, "bicubic", "reflection", False),
    ],
    "roi_align": [
        small("taps: forward", _aligned),
        typical("segment: fixed", _boxes, "roi_align", 3, (8, 3, 5), sampling_ratio=2),
        typical("gather: adaptive", _boxes, "roi_align", 3, (8, 5, 9), aligned=True),
    ],
    "nms": [small("in_order: boxes", _suppressed)],
}
