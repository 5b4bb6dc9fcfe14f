"""The common activations, in C. In float64 and for integers, PyTorch's vector loop computes them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.registry import Served, implements
from samebits.ops.pointwise import whole_vectors
from samebits.ops.pointwise.outputs import delivered
from samebits.ops.pointwise.reference import activation as reference

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST = torch.finfo(torch.float32).max

_activation = partial(implements, name="activation", across="batches", devices=("CPU",))


def _serve(op: str, x: Tensor, out: Tensor | None, *parameters: Any, function: str = "", **options: str) -> Served:
    casts = op == "sigmoid"
    if x.dtype not in _NARROW or not all(isinstance(p, int | float) and abs(p) <= _LARGEST for p in parameters):
        return whole_vectors.serve(getattr(torch.ops.aten, op).default, (x, *parameters), options, out, casts)
    result = torch.empty_like(x)
    source = x if x.stride() == result.stride() else result.copy_(x)
    backend.pick(reference.activate, x)(result, source, None, function or op, tuple(map(float, parameters)))
    return delivered(result, "elementary", out, x, casts=casts)


@_activation("sigmoid", given={"op": "sigmoid"})
@_activation("silu", given={"op": "silu"})
@_activation("mish", given={"op": "mish"})
def plain(x: Tensor, *, op: str, out: Tensor | None = None) -> Served:
    return _serve(op, x, out)


@_activation("gelu")
def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Served:
    function = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return None if function is None else _serve("gelu", x, out, function=function, approximate=approximate)


@_activation("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20, *, out: Tensor | None = None) -> Served:
    return _serve("softplus", x, out, beta, threshold)


@_activation("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1, *, out: Tensor | None = None) -> Served:
    return _serve("elu", x, out, alpha, scale, input_scale)


@_activation("glu")
def glu(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Served:
    if not (x.is_floating_point() and -x.dim() <= dim < x.dim() and x.size(dim) % 2 == 0):
        return None
    half = x.size(dim) // 2
    values, gates = x.narrow(dim, 0, half), x.narrow(dim, half, half)
    if x.dtype not in _NARROW:
        served = _serve("sigmoid", gates, None)
        return served and delivered(served[0].mul_(values), "whole_vectors", out, casts=False)
    result = torch.empty_like(values).copy_(gates)
    backend.pick(reference.activate, x)(result, result, torch.empty_like(values).copy_(values), "sigmoid", ())
    return delivered(result, "elementary", out, casts=False)
