"""Ops that sample an image at computed places.

Few cases with few widths and dtypes, since each is compiled anew. `tests/ops` goes through the options.
"""

from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from tests.cases.base import BF16, F16, F32, F64, case


def between(draw, low, high, *shape, dtype=F32):
    x = draw.index(*shape, size=2**30, skewed=False).cpu().double() / 2**30 * (high - low) + low
    return x.to(dtype if dtype == F64 else F32).to(dtype).to(draw.device, F64 if draw.wide else dtype)


def gradients(draw, fn, *inputs, dtype=F32):
    """All of them, end to end. A zero's sign is dropped: in a sum of slopes it depends on their order."""
    result = fn(*(x.requires_grad_() for x in inputs))
    found = torch.autograd.grad(result, inputs, between(draw, -1, 1, *result.shape, dtype=dtype))
    return torch.cat([x.flatten() for x in found]) + 0


@case("grid_sample", "grid_sample_backward/segment", sample=True, size=(3, 4), points=(4, 5))
@case(
    "grid_sample 3-D bf16", "grid_sample_backward/segment", size=(2, 3, 2), points=(2, 3, 2), padding="border",
    align=True, dtype=BF16, channels_last=True,
)  # fmt: skip
@case(
    "grid_sample bicubic", "grid_sample_backward/segment", size=(3, 2), points=(2, 4), mode="bicubic",
    padding="reflection",
)  # fmt: skip
def _(draw, size, points, mode="bilinear", padding="zeros", align=False, dtype=F32, channels_last=False):
    x = between(draw, -1, 1, 2, *size, 8, dtype=dtype).movedim(-1, 1)
    grid = between(draw, -1.5, 1.5, 2, *points, len(size), dtype=dtype)

    def call(x, grid):
        return F.grid_sample(x, grid, mode, padding, align)

    return gradients(draw, call, x if channels_last else x.contiguous(), grid, dtype=dtype)


def boxes(draw, count, dtype):
    corner = between(draw, -3, 6, count, 2, dtype=dtype)
    far = between(draw, 6, 22, count, 2, dtype=dtype)
    return torch.cat([draw.index(count, 1, size=2, skewed=False).to(corner.dtype), corner, far], 1)


if find_spec("torchvision"):

    @case("roi_align", "roi_align_backward/segment", sample=True, op="roi_align", size=(3, 5), sampling_ratio=2)
    @case("roi_align adaptive", "roi_align_backward/gather", sample=True, op="roi_align", aligned=True)
    @case("roi_pool", "roi_pool_backward/gather", sample=True, op="roi_pool")
    @case("ps_roi_align f16", "ps_roi_align_backward/gather", op="ps_roi_align", size=(4, 7), dtype=F16)
    @case("ps_roi_pool f16", "ps_roi_pool_backward/gather", sample=True, op="ps_roi_pool", size=(4, 7), dtype=F16)
    def _(draw, op, size=(5, 9), dtype=F32, **options):
        pool, rois = getattr(import_module("torchvision.ops"), op), boxes(draw, 3, dtype)
        x = between(draw, -1, 1, 2, 8, *size, dtype=dtype)
        return gradients(draw, lambda x: pool(x, rois, 2, 0.5, **options), x, dtype=dtype)

    @case("deform_conv2d", "deform_conv2d_backward/segment", portable=False, sample=True)
    def _(draw):
        from torchvision.ops import deform_conv2d

        def call(x, offset, weight, bias, mask):
            return deform_conv2d(x, offset, weight, bias, stride=(2, 1), padding=(1, 0), mask=mask)

        shapes = (1, 16, 3, 3), (1, 24, 2, 2), (4, 8, 3, 2), (4,), (1, 12, 2, 2)
        return gradients(draw, call, *(between(draw, -1, 1, *shape) for shape in shapes))
