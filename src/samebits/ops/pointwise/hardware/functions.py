"""The elementary and special functions."""

import ctypes
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import HALVES
from samebits.ops._core.elementary import functions, powers, special, trigonometry
from samebits.ops._core.elementary.functions import LN2, exp, log, log1p
from samebits.ops._core.elementary.terms import Formula, Term, is_nan, where
from samebits.ops._core.elementwise import serve
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware import arithmetic, complexes
from samebits.ops.pointwise.hardware.bounds import clamped
from samebits.ops.pointwise.hardware.declaring import everywhere, is_float

_function = partial(everywhere, name="function")


def _times(x: Term, y: Term, logarithm: Term) -> Term:
    return where(x.equals(0) & ~is_nan(y), 0, x * logarithm)


def _xlogy(x: Term, y: Term) -> Term:
    return _times(x, y, log(y))


def _xlog1py(x: Term, y: Term) -> Term:
    return _times(x, y, log1p(y))


def _entropy(x: Term) -> Term:
    return where(x < 0, -math.inf, where(x.equals(0), 0, -x * log(x)))


def _larger_and_gap(a: Term, b: Term) -> tuple[Term, Term]:
    """Equal infinities have no gap."""
    return where(a > b, a, b), where(a.equals(b), 0, -abs(a - b))


def _logaddexp(a: Term, b: Term) -> Term:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(exp(gap))


def _logaddexp2(a: Term, b: Term) -> Term:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(powers.exp2(gap)) / LN2


def _logit(x: Term, low: Term, high: Term) -> Term:
    x = clamped(x, low, high)
    return where(x < 0.25, log(x / (1 - x)), log1p((x + x - 1) / (1 - x)))


# These are computed in the result's width, and those below in float64.
_OWN_WIDTH: dict[str, Formula] = {
    **{name: functions.FUNCTIONS[name] for name in ("expm1", "log", "log1p", "tanh", "sigmoid")},
    "sqrt": arithmetic.root,
    "rsqrt": arithmetic.inverse_root,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp2": powers.exp2,
    "log2": powers.log2,
    "log10": powers.log10,
}
_WIDE: dict[str, Formula] = {
    **{name: getattr(powers, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: getattr(trigonometry, name) for name in ("asin", "acos", "atan", "atan2", "sinc")},
    **{name: getattr(special, name) for name in ("erfinv", "lgamma", "digamma")},
    "xlogy.Tensor": _xlogy,
    "special_xlog1py": _xlog1py,
    "special_entr": _entropy,
}


def of_any_dtype(*operands: Any, formula: Formula, wide: bool, out: Tensor | None = None) -> Served:
    return serve(formula, *operands, out=out, wide=wide)


for _schema, _formula in (_OWN_WIDTH | _WIDE).items():
    _function(_schema, given={"formula": _formula, "wide": _schema in _WIDE})(of_any_dtype)


@_function("exp")
def exponential(x: Tensor, *, out: Tensor | None = None) -> Served:
    return complexes.exp(x, out) if x.is_complex() else serve(exp, x, out=out)


@_function("hypot", given={"formula": powers.hypot, "wide": False})
@_function("logaddexp", given={"formula": _logaddexp, "wide": True})
@_function("logaddexp2", given={"formula": _logaddexp2, "wide": True})
def of_floats(a: Tensor, b: Tensor, *, formula: Formula, wide: bool, out: Tensor | None = None) -> Served:
    return serve(formula, a, b, out=out, wide=wide) if is_float(a) or is_float(b) else None


@_function("sin", given={"name": "sin"})
@_function("cos", given={"name": "cos"})
@_function("tan", given={"name": "tan"})
def circular(x: Tensor, *, name: str, out: Tensor | None = None) -> Served:
    narrow = x.dtype == torch.float32 or x.dtype in HALVES
    return serve((trigonometry.NARROW if narrow else trigonometry.WIDE)[name], x, out=out, wide=True)


def logit_bounds(x: Tensor, eps: float) -> tuple[float, float]:
    """As PyTorch rounds them."""
    if x.dtype == torch.float64:
        return eps, 1 - eps
    low = _to_float32(eps)
    return low, _to_float32(1 - low)


def _to_float32(x: float) -> float:
    return ctypes.c_float(x).value


@_function("logit")
def logit(x: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Served:
    bounds = (-math.inf, math.inf) if eps is None or eps < 0 else logit_bounds(x, eps)
    return serve(_logit, x, *bounds, out=out, wide=True)


@_function("polygamma")
def polygamma(order: int, x: Tensor, *, out: Tensor | None = None) -> Served:
    if order not in (0, 1):
        return None
    return serve(special.trigamma if order else special.digamma, x, out=out, wide=True)
