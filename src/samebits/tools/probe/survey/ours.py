"""A call for each entry that samebits serves, with inputs on which many threads meet in one place."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.tools.bench.workload import Inputs, needed
from samebits.tools.probe.survey.call import Builder, Probe, Unavailable, backward, forward

_PLACES = 61
_ROWS_WE_COPY = 2**17


def _scatter(draw: Inputs, op: Callable[[Tensor, Tensor, Tensor], object], *width: int) -> Probe:
    terms = draw.scaled(2**16 if width else 2**20)
    return forward(op, draw.normal(_PLACES, *width), draw.index(terms, _PLACES), draw.normal(terms, *width))


def _index_put(out: Tensor, index: Tensor, source: Tensor) -> object:
    return [out.index_put((index,), source, accumulate) for accumulate in (False, True)]


def _put(out: Tensor, index: Tensor, source: Tensor) -> object:
    return [out.put(index, source, accumulate) for accumulate in (False, True)]


def _scatter_reduce(out: Tensor, index: Tensor, source: Tensor) -> object:
    return [out.scatter_reduce(0, index, 1 + source / 1e3, how) for how in ("mean", "prod")]


def _rows(draw: Inputs, op: Callable[[Tensor, Tensor], Tensor]) -> Probe:
    return forward(op, draw.normal(_PLACES, 4), draw.index(_ROWS_WE_COPY, _PLACES))


def _lookup(draw: Inputs, op: Callable[[Tensor, Tensor], object]) -> Probe:
    bags = draw.scaled(2**14)
    return backward(op, draw.normal(_PLACES, 32), draw.index(4 * bags, _PLACES).view(bags, 4))


def _bags(table: Tensor, index: Tensor) -> object:
    return [functional.embedding_bag(index, table, mode=mode) for mode in ("sum", "max")]


def _sparse_mm(draw: Inputs) -> Probe:
    matrix = draw.normal(16, draw.scaled(2**17)).relu()
    layouts, dense = (matrix.to_sparse_csr(), matrix.to_sparse()), draw.normal(matrix.size(1), 8)
    return forward(lambda csr, coo, x: (torch.mv(csr, x[:, 0].contiguous()), csr @ x, coo @ x), *layouts, dense)


def _grid_sample(draw: Inputs) -> Probe:
    def sample(volume: Tensor, grid: Tensor) -> object:
        # Aligned corners send the first to cuDNN.
        flat = [functional.grid_sample(volume[:, :, 0], grid[:, 0, ..., :2], align_corners=a) for a in (True, False)]
        return flat, functional.grid_sample(volume, grid, align_corners=False)

    return backward(sample, draw.normal(2, 4, 4, 8, 8), draw.normal(2, 1, draw.scaled(256), 64, 3).tanh())


def _torchvision(op: str) -> Any:
    if find_spec("torchvision") is None:
        raise Unavailable("needs torchvision")
    return getattr(needed("torchvision").ops, op)


def _regions(draw: Inputs, op: str) -> Probe:
    pool, count = _torchvision(op), draw.scaled(1024)
    corner = torch.rand(count, 2, device=draw.device) * 6
    boxes = torch.cat([draw.index(count, 2)[:, None], corner, corner + 9], 1)
    return backward(lambda image, boxes: pool(image, boxes, 3), draw.normal(2, 18, 16, 16), boxes)


def _deform_conv2d(draw: Inputs) -> Probe:
    convolve, rows = _torchvision("deform_conv2d"), draw.scaled(64)
    inputs = draw.normal(2, 8, rows, 32), 3 * draw.normal(2, 18, rows, 32), draw.normal(8, 8, 3, 3)
    return backward(partial(convolve, padding=1), *inputs)


def _windows(draw: Inputs, op: Callable[[Tensor], object]) -> Probe:
    """`op` gets volumes, and makes planes and lines of them."""
    return backward(op, draw.normal(1, max(round(32 * draw.scale), 1), 7, 13, 37))


def _interpolate(x: Tensor) -> object:
    resize, plane = partial(functional.interpolate, scale_factor=2.5), x.flatten(1, 2)
    planes = [resize(plane, mode=mode, antialias=aa) for mode in ("bilinear", "bicubic") for aa in (False, True)]
    return resize(x.flatten(1, 3), mode="linear"), planes, resize(x, mode="trilinear")


def _pad(x: Tensor) -> object:
    shapes = x.flatten(1, 3), x.flatten(1, 2), x
    return [functional.pad(y, (6, 6) * (y.dim() - 2), mode) for y in shapes for mode in ("reflect", "replicate")]


def _adaptive(flat: Callable[..., Tensor], solid: Callable[..., Tensor], x: Tensor) -> object:
    return flat(x.flatten(1, 2), (30, 50)), solid(x, (9, 17, 40))


def _fractional(x: Tensor) -> object:
    flat = functional.fractional_max_pool2d(x.flatten(1, 2), 4, output_size=(9, 30))
    return flat, functional.fractional_max_pool3d(x, 3, output_size=(4, 9, 30))


def _max_unpool(draw: Inputs) -> Probe:
    x = draw.normal(2, 2, draw.scaled(512), 256)
    where = draw.index(x.numel(), _PLACES).view(x.shape)
    return forward(lambda x, where: functional.max_unpool2d(x, where, (2, 2)), x, where)


def _ctc_loss(draw: Inputs) -> Probe:
    # PyTorch takes its atomic path for long inputs or large batches.
    frames, letters = draw.scaled(400), draw.scaled(400) // 4
    labels = draw.index(32 * letters, 3).view(32, letters) + 1
    lengths = torch.full((32,), frames), torch.full((32,), letters)
    return backward(lambda x, y: functional.ctc_loss(x.log_softmax(2), y, *lengths), draw.normal(frames, 32, 8), labels)


def _nll_loss2d(draw: Inputs) -> Probe:
    rows = draw.scaled(256)
    classes, loss = draw.index(32 * rows * 64, 3).view(32, rows, 64), partial(functional.nll_loss, reduction="sum")
    return forward(loss, draw.normal(32, 3, rows, 64), classes, draw.normal(3).abs())


def _bincount(draw: Inputs) -> Probe:
    count = draw.scaled(2**20)
    return forward(torch.bincount, draw.index(count, _PLACES), draw.normal(count))


def _histc(draw: Inputs) -> Probe:
    # Past 2**24 in one bin, float32 can't count exactly.
    count = 2**25 if draw.device.type == "cuda" else draw.scaled(2**20)
    return forward(lambda x: torch.histc(x, 3, -4, 4), draw.normal(count))._replace(cpu_control=False)


def _median(draw: Inputs) -> Probe:
    return forward(lambda x: (*x.median(1), *x.nanmedian(1)), draw.normal(draw.scaled(512), 2048).round())


def _scan(draw: Inputs, op: Callable[[Tensor], Tensor]) -> Probe:
    return forward(op, draw.normal(draw.scaled(2**22) + 3))


CALLS: dict[str, Builder] = {
    "index_add": lambda draw: _scatter(draw, lambda out, at, x: out.index_add(0, at, x), 16),
    "scatter_add": partial(_scatter, op=lambda out, at, x: out.scatter_add(0, at, x)),
    "scatter_reduce": partial(_scatter, op=_scatter_reduce),
    "index_reduce": lambda draw: _scatter(draw, lambda out, at, x: out.index_reduce(0, at, x, "mean"), 16),
    "index_put": lambda draw: _scatter(draw, _index_put, 16),
    "put": partial(_scatter, op=_put),
    "scatter": partial(_scatter, op=lambda out, at, x: out.scatter(0, at, x)),
    "index_copy": lambda draw: _scatter(draw, lambda out, at, x: out.index_copy(0, at, x), 16),
    "index_select": partial(_rows, op=lambda table, at: table.index_select(0, at)),
    "gather": partial(_rows, op=lambda table, at: table.gather(0, at[:, None].expand(-1, table.size(1)))),
    "embedding_backward": partial(_lookup, op=lambda table, at: functional.embedding(at, table)),
    "embedding_bag_backward": partial(_lookup, op=_bags),
    "sparse_mm": _sparse_mm,
    "grid_sample_backward": _grid_sample,
    **{f"{op}_backward": partial(_regions, op=op) for op in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    "deform_conv2d_backward": _deform_conv2d,
    "interpolate_backward": partial(_windows, op=_interpolate),
    "adaptive_avg_pool_backward": partial(
        _windows, op=partial(_adaptive, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d)
    ),
    "avg_pool3d_backward": partial(_windows, op=lambda x: functional.avg_pool3d(x, 5, 2, 2)),
    "pad_backward": partial(_windows, op=_pad),
    "adaptive_max_pool_backward": partial(
        _windows, op=partial(_adaptive, functional.adaptive_max_pool2d, functional.adaptive_max_pool3d)
    ),
    "max_pool3d_backward": partial(_windows, op=lambda x: functional.max_pool3d(x, 3, 1, 1)),
    "fractional_max_pool_backward": partial(_windows, op=_fractional),
    "max_unpool": _max_unpool,
    "ctc_loss_backward": _ctc_loss,
    "nll_loss2d": _nll_loss2d,
    "bincount": _bincount,
    "histc": _histc,
    "median": _median,
    "cumprod": partial(_scan, op=lambda x: (1 + x / 1e4).cumprod(0)),
    "logcumsumexp": partial(_scan, op=lambda x: x.logcumsumexp(0)),
}
