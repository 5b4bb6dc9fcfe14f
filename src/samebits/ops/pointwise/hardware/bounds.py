"""Ops that pick among their operands. Devices differ in the sign that they give a zero, and in that of a NaN."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.elementary import terms
from samebits.ops._core.elementary.terms import Formula, Term, is_nan, where
from samebits.ops._core.elementwise import deliver, serve
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, first_inexact, inexact, is_float

_bounds = partial(everywhere, name="bounds", only_if=inexact)


def clamped(x: Term, low: Term, high: Term) -> Term:
    """A zero at a bound keeps its sign."""
    x = where((x < low) | is_nan(low), low, x)
    return where((x > high) | is_nan(high), high, x)


def _between(x: Term, low: Term, high: Term) -> Term:
    return terms.minimum(terms.maximum(x, low), high)


def _larger_number(a: Term, b: Term) -> Term:
    return where(is_nan(a), b, where(is_nan(b), a, terms.maximum(a, b)))


def _smaller_number(a: Term, b: Term) -> Term:
    return where(is_nan(a), b, where(is_nan(b), a, terms.minimum(a, b)))


def _with_sign(size: Term, sign: Term) -> Term:
    """Which NaN an op gives is not promised, so each counts as positive."""
    return terms.copysign(size, where(is_nan(sign), 1, sign))


@_bounds("maximum", given={"formula": terms.maximum})
@_bounds("minimum", given={"formula": terms.minimum})
@_bounds("clamp_min.Tensor", given={"formula": terms.maximum})
@_bounds("clamp_max.Tensor", given={"formula": terms.minimum})
@_bounds("fmax", given={"formula": _larger_number})
@_bounds("fmin", given={"formula": _smaller_number})
@_bounds("copysign.Tensor", only_if=None, given={"formula": _with_sign})
def of_two(a: Any, b: Any, *, formula: Formula, out: Tensor | None = None) -> Served:
    return serve(formula, a, b, out=out)


@_bounds("clamp", given={"formula": clamped})
@_bounds("clamp_min", given={"formula": clamped})
@_bounds("clamp.Tensor", given={"formula": _between})
def clamp(x: Tensor, low: Any = None, high: Any = None, *, formula: Formula, out: Tensor | None = None) -> Served:
    if low is None and high is None:
        return None
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return serve(formula, x, *bounds, out=out, casts=formula is _between)


@_bounds("clamp_max")
def clamp_max(x: Tensor, high: Any, *, out: Tensor | None = None) -> Served:
    return clamp(x, None, high, formula=clamped, out=out)


@_bounds("relu")
def relu(x: Tensor, *, out: Tensor | None = None) -> Served:
    return clamp(x, 0, formula=clamped, out=out)


@_bounds("hardtanh", only_if=first_inexact)
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1, *, out: Tensor | None = None) -> Served:
    return clamp(x, low, high, formula=clamped, out=out)


def _above(x: Term, threshold: Term, otherwise: Term, value: Term) -> Term:
    return where(x <= threshold, otherwise, value)


@_bounds("threshold", only_if=first_inexact)
def threshold(x: Tensor, threshold: Any, value: Any, *, out: Tensor | None = None) -> Served:
    return serve(_above, x, threshold, value, x, out=out)


@_bounds("threshold_backward", only_if=first_inexact)
def threshold_backward(grad: Tensor, x: Tensor, threshold: Any) -> Served:
    return serve(_above, x, threshold, 0, grad)


@_bounds("signbit")
def signbit(x: Tensor, *, out: Tensor | None = None) -> Served:
    if not is_float(x) or (out is not None and out.dtype != torch.bool):
        return None
    return deliver(native(lambda: x.signbit() & ~x.isnan()), out)
