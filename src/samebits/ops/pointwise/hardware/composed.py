"""Ops that are written in others above autograd, since PyTorch's own way depends on the release or the C library."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import broadcasting
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, is_complex

_composed = partial(everywhere, name="composed", composite=True, planned=False)


@_composed("pow.Scalar", only_if=lambda base, exponent: exponent.requires_grad and torch.is_grad_enabled())
def power_of_number(base: Any, exponent: Tensor) -> Served:
    """PyTorch's derivative takes the base's logarithm from the C library."""
    if is_complex(base) or is_complex(exponent):
        return None
    real = torch.float64 if exponent.dtype == torch.float64 else torch.float32
    return torch.pow(exponent.new_full((), base, dtype=real), exponent.contiguous()).to(exponent.dtype), "of others"


@_composed("ldexp.Tensor")
@_composed("ldexp_", given={"in_place": True})
def ldexp(x: Tensor, exponent: Tensor, *, in_place: bool = False) -> Served:
    """Some releases multiply by a power, which can overflow. This takes the power in two halves."""
    if is_complex(x) or is_complex(exponent):
        return None
    half = (exponent.detach().double() / 2).floor().clamp(-1022, 1023)
    result = x.to(torch.float64, copy=True) * half.exp2() * (exponent - half).exp2()
    result = result.to(broadcasting.real_dtype_of((x, exponent)))
    if in_place and not (result.shape == x.shape and x.is_floating_point()):
        return None
    return x.copy_(result) if in_place else result, "of others"
