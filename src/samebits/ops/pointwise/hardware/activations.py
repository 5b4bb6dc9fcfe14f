"""The activations. In half types they take shorter formulas, whose few ulps of float32 are lost in the rounding."""

from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import HALVES
from samebits.ops._core.elementary import functions, pairs, powers, special
from samebits.ops._core.elementary.terms import Formula, Term, where
from samebits.ops._core.elementwise import apply, serve
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, is_float

_activation = partial(everywhere, name="activation")
# 2 sqrt(2 / pi), and its product with the cube's coefficient.
LINEAR = Fraction("1.59576912160573071175978423973752747")
CUBIC = LINEAR * Fraction("0.044715")


def _serve(formula: Formula, x: Tensor, *parameters: Any, out: Tensor | None, wide: bool = False) -> Served:
    """`wide` is for formulas that would be over 2 ulps off in float32."""
    if not is_float(x):
        return None
    return serve(formula, x, *parameters, out=out, wide=wide and x.dtype not in HALVES, casts=False)


def _silu(x: Term) -> Term:
    return powers.times_sigmoid(x, pairs.pair_of(x))


def _gelu_tanh(x: Term) -> Term:
    """With 1 + tanh u as 2 sigmoid 2u, which doesn't cancel."""
    slope = pairs.exact_product(x, x) * pairs.constant(x, CUBIC) + pairs.constant(x, LINEAR)
    return powers.times_sigmoid(x, slope * x)


@_activation("silu")
def silu(x: Tensor, *, out: Tensor | None = None) -> Served:
    return _serve(functions.silu if x.dtype in HALVES else _silu, x, out=out)


@_activation("gelu")
def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Served:
    formulas = {"none": (special.gelu, functions.gelu), "tanh": (_gelu_tanh, functions.gelu_tanh)}.get(approximate)
    return formulas and _serve(formulas[x.dtype in HALVES], x, out=out)


@_activation("mish")
def mish(x: Tensor, *, out: Tensor | None = None) -> Served:
    return _serve(functions.mish, x, out=out, wide=True)


@_activation("softplus")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20, *, out: Tensor | None = None) -> Served:
    return _serve(functions.softplus, x, beta, threshold, out=out, wide=True)


@_activation("elu")
def elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1, *, out: Tensor | None = None) -> Served:
    return _serve(functions.elu, x, alpha, scale, input_scale, out=out, wide=(alpha, scale, input_scale) != (1, 1, 1))


def _gated(x: Term, gate: Term) -> Term:
    return x * functions.sigmoid(gate)


def halves_of(x: Tensor, dim: int) -> tuple[Tensor, Tensor] | None:
    if not (is_float(x) and -x.dim() <= dim < x.dim() and x.size(dim) % 2 == 0):
        return None
    half = x.size(dim) // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


@_activation("glu")
def glu(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Served:
    halves = halves_of(x, dim)
    return halves and _serve(_gated, *halves, out=out, wide=True)


def _log_sigmoid(x: Term) -> tuple[Term, Term]:
    power = functions.exp(-abs(x))
    return where(x < 0, x, 0) - functions.log1p(power), power


@_activation("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> Served:
    """Only PyTorch's backward on a CPU reads the buffer, should it run outside the level."""
    if not is_float(x):
        return None
    result, buffer = apply(_log_sigmoid, x.contiguous(), wide=x.dtype not in HALVES)
    return (result, buffer if x.is_cpu else x.new_empty(0)), "formula"


def sloped(x: Term, slope: Term, value: Term) -> Term:
    return where(x > 0, value, value * slope)


@_activation("leaky_relu")
def leaky_relu(x: Tensor, slope: Any = 0.01, *, out: Tensor | None = None) -> Served:
    return _serve(sloped, x, slope, x, out=out)


@_activation("_prelu_kernel")
def prelu(x: Tensor, weight: Tensor) -> Served:
    return _serve(sloped, x, weight, x, out=None) if weight.dtype == x.dtype else None


def _hardsigmoid(x: Term) -> Term:
    return where(x < -3, 0, functions.at_most(x + 3, 6)) / 6


def _hardswish(x: Term) -> Term:
    return x * (where(x < -3, 0, functions.at_most(x + 3, 6)) * (1 / 6))


@_activation("hardsigmoid")
def hardsigmoid(x: Tensor, *, out: Tensor | None = None) -> Served:
    return _serve(_hardsigmoid, x, out=out)


@_activation("hardswish")
def hardswish(x: Tensor, *, out: Tensor | None = None) -> Served:
    return _serve(_hardswish, x, out=out, wide=True)


def outside(x: Term, bound: Term, value: Term) -> Term:
    return where(abs(x) <= bound, 0, value)


def _shrunk(x: Term, bound: Term) -> Term:
    return where(x > bound, x - bound, where(x < -bound, x + bound, x * 0))


@_activation("hardshrink")
def hardshrink(x: Tensor, bound: Any = 0.5, *, out: Tensor | None = None) -> Served:
    return _serve(outside, x, bound, x, out=out)


@_activation("softshrink")
def softshrink(x: Tensor, bound: Any = 0.5, *, out: Tensor | None = None) -> Served:
    suits = is_float(x) and isinstance(bound, int | float) and 0 <= bound <= torch.finfo(x.dtype).max
    return _serve(_shrunk, x, bound, out=out) if suits else None
