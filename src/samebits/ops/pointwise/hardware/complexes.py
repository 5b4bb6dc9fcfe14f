"""Complex arithmetic, by real and imaginary parts."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import broadcasting
from samebits.ops._core.elementary import functions, powers, trigonometry
from samebits.ops._core.elementary.terms import Formula, Term, is_nan, multiply_add, where
from samebits.ops._core.elementwise import apply, deliver, serve
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, is_complex
from samebits.runtime.plans.sizes import needs_python

_complex = partial(everywhere, name="complex")
_PRECISE = torch.complex64, torch.complex128


def scaled_sum(a: Term, b: Term, c: Term, d: Term, alpha: Term) -> tuple[Term, Term]:
    return multiply_add(c, alpha, a), multiply_add(d, alpha, b)


def product(a: Term, b: Term, c: Term, d: Term) -> tuple[Term, Term]:
    return multiply_add(a, c, -(b * d)), multiply_add(a, d, b * c)


def quotient(a: Term, b: Term, c: Term, d: Term) -> tuple[Term, Term]:
    """Smith's, which squares nothing that could overflow."""
    flat, zero = abs(c) >= abs(d), c.equals(0) & d.equals(0)
    larger, smaller = where(flat, c, d), where(flat, d, c)
    ratio = where(zero, 0, smaller / larger)
    divisor = where(zero, 0, multiply_add(smaller, ratio, larger))
    real = where(flat, multiply_add(b, ratio, a), multiply_add(a, ratio, b))
    return real / divisor, where(flat, multiply_add(-a, ratio, b), multiply_add(b, ratio, -a)) / divisor


def _from_polar(size: Term, angle: Term) -> tuple[Term, Term]:
    sine, cosine = trigonometry.sincos(angle, narrow=False)
    return size * cosine, size * sine


def _exp(a: Term, b: Term) -> tuple[Term, Term]:
    real, imaginary = _from_polar(functions.exp(a), b)
    return real, where(b.equals(0), b, imaginary)


def _direction(a: Term, b: Term) -> tuple[Term, Term]:
    size = powers.hypot(a, b)
    return where(size.equals(0), 0, a / size), where(size.equals(0), 0, b / size)


def _angle_of_real(x: Term) -> Term:
    return where(is_nan(x), x, where(x < 0, math.pi, 0))


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if is_complex(x) else (x, 0.0)


def _joined(formula: Formula, operands: list[Any], dtype: torch.dtype, out: Tensor | None, wide: bool) -> Served:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if dtype not in _PRECISE or not tensors or broadcasting.shape_of(tensors) is None:
        return None
    if len({x.device for x in tensors if x.dim() or not x.is_cpu}) > 1:
        return None
    return deliver(torch.complex(*apply(formula, *operands, dtype=dtype.to_real(), wide=wide)), out)


def binary(formula: Formula, x: Any, y: Any, *numbers: Any, out: Tensor | None) -> Served:
    needs_python("complex numbers")
    dtype = torch.result_type(x, y)
    grows = isinstance(y, Tensor) and out is not None and out is x and out.shape != broadcasting.shape_of([out, y])
    if grows or any(map(is_complex, numbers)):
        return None
    return _joined(formula, [*_parts(x), *_parts(y), *numbers], dtype, out, dtype == torch.complex128)


@_complex("polar.out")
def polar(size: Tensor, angle: Tensor, *, out: Tensor | None = None) -> Served:
    needs_python("complex numbers")
    if size.dtype != angle.dtype or size.dtype not in (torch.float32, torch.float64):
        return None
    dtype = size.dtype.to_complex()
    return _joined(_from_polar, [size, angle], dtype, out, True) if out is None or out.dtype == dtype else None


@_complex("abs.out", only_if=lambda x, **_: x.dtype.is_complex)
def absolute(x: Tensor, *, out: Tensor | None = None) -> Served:
    needs_python("complex numbers")
    return serve(powers.hypot, x.real, x.imag, out=out)


def exp(x: Tensor, out: Tensor | None) -> Served:
    needs_python("complex numbers")
    return _joined(_exp, [*_parts(x)], x.dtype, out, True)


@_complex("sgn", only_if=lambda x, **_: x.dtype.is_complex)
def direction(x: Tensor, *, out: Tensor | None = None) -> Served:
    needs_python("complex numbers")
    return _joined(_direction, [*_parts(x)], x.dtype, out, x.dtype == torch.complex128)


@_complex("angle")
def angle(x: Tensor, *, out: Tensor | None = None) -> Served:
    if not x.is_complex():
        return serve(_angle_of_real, x, out=out)
    needs_python("complex numbers")
    return serve(trigonometry.atan2, x.imag, x.real, out=out, wide=True)
