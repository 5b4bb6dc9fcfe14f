"""The activations' backward ops."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from samebits.ops._core.elementary import special
from samebits.ops._core.elementary.functions import at_most, exp
from samebits.ops._core.elementary.terms import Formula, Term, multiply_add, where
from samebits.ops._core.elementwise import apply, serve
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware import activations
from samebits.ops.pointwise.hardware.declaring import everywhere, is_float
from samebits.ops.pointwise.hardware.functions import logit_bounds

_gradient = partial(everywhere, name="activation_backward")


def _serve(formula: Formula, grad: Tensor, *others: Any) -> Served:
    return serve(formula, grad, *others) if is_float(grad) else None


def _sigmoids(x: Term) -> tuple[Term, Term]:
    """Of x and of -x. Taking one from 1 would lose the other's digits."""
    power = exp(-abs(x))
    larger = 1 / (power + 1)
    smaller = power * larger
    return where(x < 0, smaller, larger), where(x < 0, larger, smaller)


def _sigmoid(grad: Term, y: Term) -> Term:
    return grad * (1 - y) * y


def _tanh(grad: Term, y: Term) -> Term:
    return grad * multiply_add(-y, y, 1)


def _silu(grad: Term, x: Term) -> Term:
    gate, rest = _sigmoids(x)
    return grad * (gate * multiply_add(x, rest, 1))


def _gelu(grad: Term, x: Term) -> Term:
    cdf, density = special.normal_cdf_and_density(x)
    return grad * multiply_add(x, density, cdf)


def _gelu_tanh(grad: Term, x: Term) -> Term:
    # Far past this the derivative is 0 or 1, and the cube would overflow.
    square, linear, cubic = at_most(x * x, 1e4), float(activations.LINEAR), float(activations.CUBIC)
    gate, rest = _sigmoids(x * multiply_add(square, cubic, linear))
    return grad * multiply_add(x * (gate * rest), multiply_add(square, 3 * cubic, linear), gate)


def _mish(grad: Term, x: Term) -> Term:
    """With n = e (e + 2), the tanh is n / (n + 2), and its derivative 4 e (e + 1) / (n + 2)^2."""
    power = exp(at_most(x, 21))
    n = power * (power + 2)
    inverse = 1 / (n + 2)
    return grad * multiply_add(at_most(x, 21) * 4 * (power * inverse), (power + 1) * inverse, n / (n + 2))


def _softplus(grad: Term, x: Term, beta: Term, threshold: Term) -> Term:
    return where(x * beta > threshold, grad, grad * _sigmoids(x * beta)[0])


def _log_sigmoid(grad: Term, x: Term) -> Term:
    return grad * _sigmoids(x)[1]


def _hardtanh(grad: Term, x: Term, low: Term, high: Term) -> Term:
    return where((x <= low) | (x >= high), 0, grad)


def _hardsigmoid(grad: Term, x: Term) -> Term:
    return where(abs(x) < 3, grad / 6, 0)


def _hardswish(grad: Term, x: Term) -> Term:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


def _shrink(grad: Term, x: Term, bound: Term) -> Term:
    return activations.outside(x, bound, grad)


@_gradient("sigmoid_backward", given={"formula": _sigmoid})
@_gradient("tanh_backward", given={"formula": _tanh})
@_gradient("silu_backward", given={"formula": _silu})
@_gradient("mish_backward", given={"formula": _mish})
@_gradient("softplus_backward", given={"formula": _softplus})
@_gradient("hardtanh_backward", given={"formula": _hardtanh})
@_gradient("hardsigmoid_backward", given={"formula": _hardsigmoid})
@_gradient("hardswish_backward", given={"formula": _hardswish})
@_gradient("hardshrink_backward", given={"formula": _shrink})
@_gradient("softshrink_backward", given={"formula": _shrink})
def plain(grad: Tensor, *others: Any, formula: Formula) -> Served:
    return _serve(formula, grad, *others)


@_gradient("gelu_backward")
def gelu(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Served:
    formula = {"none": _gelu, "tanh": _gelu_tanh}.get(approximate)
    return None if formula is None else _serve(formula, grad, x)


@_gradient("log_sigmoid_backward")
def log_sigmoid(grad: Tensor, x: Tensor, buffer: Tensor) -> Served:
    return _serve(_log_sigmoid, grad, x)


def _logit(grad: Term, x: Term, low: Term, high: Term, otherwise: Term) -> Term:
    return where((x < low) | (x > high), otherwise, grad / (x * (1 - x)))


@_gradient("logit_backward")
def logit(grad: Tensor, x: Tensor, eps: float | None = None) -> Served:
    return _serve(_logit, grad, x, *((0, 1, math.nan) if eps is None or eps < 0 else (*logit_bounds(x, eps), 0)))


def _elu(grad: Term, x: Term, negative: Term, scale: Term, input_scale: Term) -> Term:
    return grad * where(x <= 0, input_scale * negative * exp(x * input_scale), scale)


def _elu_from_result(grad: Term, y: Term, negative: Term, scale: Term, input_scale: Term) -> Term:
    return grad * where(y <= 0, input_scale * (y + negative), scale)


@_gradient("elu_backward")
def elu(grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Served:
    if is_result and alpha < 0:
        return None
    return _serve(_elu_from_result if is_result else _elu, grad, x, alpha * scale, scale, input_scale)


@_gradient("leaky_relu_backward")
def leaky_relu(grad: Tensor, x: Tensor, slope: Any, is_result: bool) -> Served:
    return None if is_result and slope < 0 else _serve(activations.sloped, x, slope, grad)


def _prelu(x: Term, weight: Term, grad: Term) -> tuple[Term, Term]:
    return activations.sloped(x, weight, grad), where(x > 0, 0, x * grad)


@_gradient("_prelu_kernel_backward")
def prelu(grad: Tensor, x: Tensor, weight: Tensor) -> Served:
    if not (is_float(x) and grad.dtype == x.dtype == weight.dtype and grad.device == x.device == weight.device):
        return None
    return apply(_prelu, x, weight, grad), "formula"


def _glu(grad: Term, x: Term, gate: Term) -> tuple[Term, Term]:
    share, rest = _sigmoids(gate)
    return grad * share, grad * x * (share * rest)


@_gradient("glu_backward")
def glu(grad: Tensor, x: Tensor, dim: int) -> Served:
    halves = activations.halves_of(x, dim)
    if halves is None or (grad.shape, grad.dtype, grad.device) != (halves[0].shape, x.dtype, x.device):
        return None
    result = x.new_empty(x.shape)
    apply(_glu, grad, *halves, out=activations.halves_of(result, dim))
    return result, "formula"
