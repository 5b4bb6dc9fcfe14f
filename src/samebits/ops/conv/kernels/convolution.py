"""Chooses a convolution's kernel, by the level, the dtype and the weight's shape alone."""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.kernels.launch import ROCM
from samebits.ops.conv.geometry import Geometry
from samebits.ops.conv.kernels import direct, implicit
from samebits.ops.conv.reference import convolution as reference
from samebits.runtime import level
from samebits.runtime.level import Level

# A product pads the channels to 4 or 8, and a coordinate may lie as far outside the input as inside.
NARROW = 1 << 28


@backend.kernel_for(reference.convolve)
def convolve(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, tf32: bool) -> None:
    filters, bias = geometry.filters(weight), None if bias is None else bias.contiguous()
    wide = max(x.numel(), out.numel(), weight.numel(), *geometry.numbers()) >= NARROW
    if geometry.is_one_chain(x.dtype):
        direct.convolve(out, x, filters, bias, geometry, wide)
    elif level.current is Level.HARDWARE:
        implicit.convolve(out, x, filters, bias, geometry, "ieee", wide, torch.float32)
    else:
        implicit.convolve(out, x, filters, bias, geometry, _precision(x, tf32), wide, x.dtype)


def _precision(x: Tensor, tf32: bool) -> implicit.Precision:
    if backend.before_ampere(x.device):
        return "ieee"
    # Of AMD's GPUs, Triton compiles "tf32" for one generation only.
    return "half" if x.dtype != torch.float32 else "tf32" if tf32 and not ROCM else "ieee"
