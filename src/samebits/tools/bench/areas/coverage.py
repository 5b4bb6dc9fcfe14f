"""Ops that PyTorch's flag refuses, slows or lets vary, and vision models built on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.tools.bench.areas.sums import embedding_bag
from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of, needed


def _both_ways(forward: Callable[..., Tensor], *inputs: Tensor) -> Case:
    """Forward reads the inputs and writes a result; backward reads its gradient and writes theirs."""
    with torch.no_grad():
        upstream = torch.randn_like(forward(*inputs))
    for each in inputs:
        each.requires_grad_()
    return Case(lambda: torch.autograd.grad(forward(*inputs), inputs, upstream), 2 * bytes_of(*inputs, upstream))


def _planes(draw: Inputs, batch: int, channels: int, *sides: int) -> Tensor:
    """Scaling takes from the batch and then from the channels. The sides stay, since they decide what overlaps."""
    planes = max(round(batch * channels * draw.scale), 1)
    return draw.normal(max(planes // channels, 1), min(planes, channels), *sides)


def windowed(draw: Inputs, forward: Callable[..., Tensor], shape: tuple[int, ...], **options: Any) -> Case:
    return _both_ways(partial(forward, **options), _planes(draw, *shape))


def _fractional_max_pool(x: Tensor) -> Tensor:
    samples = x.new_full((*x.shape[:2], 2), 0.5)
    pooled: Tensor = functional.fractional_max_pool2d(x, 3, output_size=40, _random_samples=samples)
    return pooled


def grid_sample(draw: Inputs, shape: tuple[int, ...]) -> Case:
    image = _planes(draw, *shape)
    grid = torch.rand(len(image), *shape[2:], len(shape) - 2, device=draw.device) * 2 - 1
    return _both_ways(partial(functional.grid_sample, align_corners=False), image, grid)


def regions(draw: Inputs, op: str, channels: int = 256, **options: int) -> Case:
    pool = getattr(needed("torchvision").ops, op)
    images, count = draw.normal(max(round(4 * draw.scale), 1), channels, 64, 64), draw.scaled(512)
    corner = torch.rand(count, 2, device=draw.device) * 30
    boxes = torch.cat([draw.index(count, len(images))[:, None], corner, corner + 20], 1)
    return _both_ways(lambda x: pool(x, boxes, 7, **options), images)


def deform_conv2d(draw: Inputs) -> Case:
    convolve, image = needed("torchvision").ops.deform_conv2d, _planes(draw, 4, 64, 64, 64)
    offset, weight = draw.normal(len(image), 18, 64, 64), draw.normal(64, image.size(1), 3, 3)
    return _both_ways(partial(convolve, padding=1), image, offset, weight)


def conv2d(draw: Inputs) -> Case:
    image = _planes(draw, 32, 64, 56, 56)
    return _both_ways(partial(functional.conv2d, padding=1), image, draw.normal(64, image.size(1), 3, 3))


def max_unpool(draw: Inputs) -> Case:
    pooled, where = functional.max_pool2d(_planes(draw, 16, 64, 129, 129), 3, 2, return_indices=True)
    pooled += torch.randn_like(pooled)  # So that it matters which of two writes to one place wins.
    call = partial(functional.max_unpool2d, pooled, where, (3, 3), (2, 2))
    return Case(call, bytes_of(pooled, where, call()))


def segmentation_loss(draw: Inputs) -> Case:
    rows = draw.scaled(256)
    scores, classes = draw.normal(8, 21, rows, 256), draw.index(8 * rows * 256, 21).view(8, rows, 256)
    return Case(lambda: functional.cross_entropy(scores, classes), bytes_of(scores, classes))


def ctc_loss(draw: Inputs) -> Case:
    batch = draw.scaled(32)
    labels = draw.index(batch * 60, 31).view(batch, 60) + 1
    frames, letters = (torch.full((batch,), length, device=draw.device) for length in (400, 60))
    scores = draw.normal(400, batch, 32)
    return _both_ways(lambda x: functional.ctc_loss(x.log_softmax(2), labels, frames, letters), scores)


def bincount(draw: Inputs) -> Case:
    count = draw.scaled(2**23)
    bins, weights = draw.index(count, 1000), draw.normal(count)
    return Case(lambda: torch.bincount(bins, weights), bytes_of(bins, weights) + 1000 * 4)


def histc(draw: Inputs) -> Case:
    x = draw.normal(draw.scaled(2**23))
    return Case(lambda: torch.histc(x, 100, -4, 4), bytes_of(x) + 100 * 4)


def select(draw: Inputs, pick: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Case:
    x = draw.normal(draw.scaled(2048), 2048).round()  # Many ties.
    return Case(lambda: tuple(pick(x)), bytes_of(x) + len(x) * 12)


def scan(draw: Inputs, op: Callable[[Tensor, int], Tensor], shape: tuple[int, ...]) -> Case:
    x = draw.normal(draw.scaled(shape[0]), *shape[1:])
    if op is torch.cumprod:
        x.div_(1e4).add_(1)  # Near 1, so that products stay in range.
    return Case(lambda: op(x, -1), 2 * bytes_of(x))


def compiled_cumsum(draw: Inputs) -> Case:
    x = draw.normal(draw.scaled(1_000_003))
    return Case(lambda compiled: compiled(x), 2 * bytes_of(x), to_compile=lambda x: (x * 2).cumsum(0))


def vision_model(draw: Inputs, name: str, batch: int, side: int, segments: bool) -> Case:
    models, options = needed("torchvision").models, {"weights_backbone": None} if segments else {}
    with draw.device:
        network = models.get_model(name, **options)
    weights = list(network.parameters())
    # Batch normalisation needs two images, and the network's strides need 32 pixels.
    batch, side = max(round(batch * draw.scale), 2), max(round(side * min(draw.scale, 1) ** 0.5), 32)
    images = draw.normal(batch, 3, side, side)
    classes = draw.index(batch * side * side, 21).view(batch, side, side) if segments else draw.index(batch, 1000)

    def step() -> object:
        torch.manual_seed(0)
        # Few CPUs have bfloat16 convolutions, and emulating them is very slow.
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            scores = network(images)
            loss = functional.cross_entropy(scores["out"] if segments else scores, classes)
        return torch.autograd.grad(loss, weights, allow_unused=True)

    return Case(step)


def _window(forward: Callable[..., Tensor], *shape: int, **options: Any) -> Builder:
    return partial(windowed, forward=forward, shape=shape, **options)


_resize = partial(_window, functional.interpolate, scale_factor=2.5)
_pad = partial(_window, functional.pad)

WORKLOADS: dict[str, Builder] = {
    "adaptive_avg_pool2d bwd": _window(functional.adaptive_avg_pool2d, 16, 512, 65, 65, output_size=6),
    "adaptive_avg_pool3d bwd": _window(functional.adaptive_avg_pool3d, 4, 64, 33, 33, 33, output_size=5),
    "adaptive_max_pool2d bwd": _window(functional.adaptive_max_pool2d, 16, 256, 65, 65, output_size=40),
    "adaptive_max_pool3d bwd": _window(functional.adaptive_max_pool3d, 8, 64, 33, 33, 33, output_size=20),
    "avg_pool3d bwd": _window(functional.avg_pool3d, 4, 32, 64, 64, 64, kernel_size=3, stride=2, padding=1),
    "bincount weights 8M": bincount,
    "compiled cumsum 1M": compiled_cumsum,
    "conv2d bwd": conv2d,
    "cross_entropy 2d (segmentation)": segmentation_loss,
    "ctc_loss bwd": ctc_loss,
    "cumprod 1d 8M": partial(scan, op=torch.cumprod, shape=(2**23,)),
    "cumsum 1d 32M": partial(scan, op=torch.cumsum, shape=(2**25,)),
    "cumsum 4096x8192": partial(scan, op=torch.cumsum, shape=(4096, 8192)),
    "deform_conv2d bwd": deform_conv2d,
    "embedding_bag max bwd": partial(embedding_bag, mode="max"),
    "fractional_max_pool2d bwd": _window(_fractional_max_pool, 16, 128, 64, 64),
    "grid_sample 2d bwd": partial(grid_sample, shape=(16, 64, 128, 128)),
    "grid_sample 3d bwd": partial(grid_sample, shape=(2, 16, 64, 64, 64)),
    "histc 8M": histc,
    "interpolate bicubic bwd": _resize(16, 128, 64, 64, mode="bicubic"),
    "interpolate bilinear antialias bwd": _resize(16, 128, 64, 64, mode="bilinear", antialias=True),
    "interpolate bilinear bwd": _resize(16, 128, 64, 64, mode="bilinear"),
    "interpolate linear bwd": _resize(32, 256, 1024, mode="linear"),
    "interpolate trilinear bwd": _resize(2, 32, 32, 32, 32, mode="trilinear"),
    "kthvalue": partial(select, pick=lambda x: x.kthvalue(700, 1)),
    "logcumsumexp 1d 8M": partial(scan, op=torch.logcumsumexp, shape=(2**23,)),
    "max_pool3d bwd": _window(functional.max_pool3d, 4, 32, 64, 64, 64, kernel_size=3, stride=2, padding=1),
    "max_unpool2d": max_unpool,
    "median indices": partial(select, pick=lambda x: x.median(1)),
    # Position-sensitive pooling needs a multiple of 7 x 7 channels.
    "ps_roi_align bwd": partial(regions, op="ps_roi_align", channels=490, sampling_ratio=2),
    "ps_roi_pool bwd": partial(regions, op="ps_roi_pool", channels=490),
    "reflection_pad1d bwd": _pad(32, 256, 4096, pad=(3, 3), mode="reflect"),
    "reflection_pad2d bwd": _pad(16, 64, 128, 128, pad=(3,) * 4, mode="reflect"),
    "reflection_pad3d bwd": _pad(4, 16, 64, 64, 64, pad=(1,) * 6, mode="reflect"),
    "replication_pad2d bwd": _pad(16, 64, 128, 128, pad=(3,) * 4, mode="replicate"),
    "roi_align bwd": partial(regions, op="roi_align", sampling_ratio=2),
    "roi_pool bwd": partial(regions, op="roi_pool"),
    "torchvision deeplabv3 amp": partial(vision_model, name="deeplabv3_resnet50", batch=8, side=512, segments=True),
    "torchvision resnet50 amp": partial(vision_model, name="resnet50", batch=128, side=224, segments=False),
}
