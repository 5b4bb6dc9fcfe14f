"""Sums, products, quotients and powers. Where one IEEE operation makes the result on every device, PyTorch serves."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import broadcasting
from samebits.ops._core.dtypes import FLOATS, HALVES
from samebits.ops._core.elementary import powers, terms
from samebits.ops._core.elementary.terms import Formula, Term, copysign, floor, multiply_add, nearest, where
from samebits.ops._core.elementwise import serve
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware import complexes
from samebits.ops.pointwise.hardware.declaring import everywhere, first_inexact, inexact, is_complex, is_float

_arithmetic = partial(everywhere, name="arithmetic")


def scaled_sum(a: Term, b: Term, alpha: Term) -> Term:
    return multiply_add(b, alpha, a)


def product(a: Term, b: Term) -> Term:
    return a * b


def quotient(a: Term, b: Term) -> Term:
    return a / b


def added_product(x: Term, a: Term, b: Term, value: Term) -> Term:
    return where(value.equals(1), multiply_add(a, b, x), multiply_add(a * b, value, x))


def added_quotient(x: Term, a: Term, b: Term, value: Term) -> Term:
    return multiply_add(a / b, value, x)


def interpolated(start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that the weights 0 and 1 give the ends."""
    near = abs(weight) < 0.5
    return multiply_add(where(near, weight, weight - 1), end - start, where(near, start, end))


def root(x: Term) -> Term:
    return terms.sqrt(x)


def inverse_root(x: Term) -> Term:
    return 1 / terms.sqrt(x)


def _rounds_otherwise(a: Any, b: Any, *, out: Tensor | None = None) -> bool:
    """Beside a half type, devices differ in whether a number or another dtype is rounded to that type first."""
    if is_complex(a) or is_complex(b):
        return True
    first, second = getattr(a, "dtype", None), getattr(b, "dtype", None)
    if first not in HALVES and second not in HALVES:
        # Integers and a float give the default dtype, which may be a half type.
        return first not in FLOATS and second not in FLOATS and inexact(a, b)
    if first == second and a.device == b.device:
        return out is not None and out.dtype != first
    return broadcasting.real_dtype_of((a, b)) in HALVES


def _sum_differs(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None = None) -> bool:
    return _rounds_otherwise(a, b, out=out) or (alpha != 1 and alpha != -1 and inexact(a, b))


def _is_truth(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool


@_arithmetic("add.Tensor", only_if=_sum_differs)
def add(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None = None) -> Served:
    if isinstance(alpha, bool):
        return None
    if is_complex(a) or is_complex(b):
        return complexes.binary(complexes.scaled_sum, a, b, alpha, out=out)
    return serve(scaled_sum, a, b, alpha, out=out)


@_arithmetic("sub.Tensor", only_if=_sum_differs)
def sub(a: Any, b: Any, *, alpha: Any = 1, out: Tensor | None = None) -> Served:
    return None if any(map(_is_truth, (a, b, alpha))) else add(a, b, alpha=alpha * -1.0, out=out)


@_arithmetic("rsub.Tensor", only_if=_sum_differs)
def rsub(a: Any, b: Any, *, alpha: Any = 1) -> Served:
    return sub(b, a, alpha=alpha)


@_arithmetic("mul.Tensor", only_if=_rounds_otherwise)
def mul(a: Any, b: Any, *, out: Tensor | None = None) -> Served:
    if is_complex(a) or is_complex(b):
        return complexes.binary(complexes.product, a, b, out=out)
    return serve(product, a, b, out=out)


def _quotient_differs(a: Any, b: Any, *, rounding_mode: str | None = None, out: Tensor | None = None) -> bool:
    """A GPU multiplies by the reciprocal of a number."""
    if rounding_mode is not None:
        return inexact(a, b)
    return not (isinstance(b, Tensor) and b.dim()) or _rounds_otherwise(a, b, out=out)


def _truncated_quotient(a: Term, b: Term) -> Term:
    return terms.trunc(a / b)


@_arithmetic("div.Tensor", only_if=_quotient_differs)
@_arithmetic("div.Tensor_mode", only_if=_quotient_differs)
def div(a: Any, b: Any, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Served:
    if rounding_mode == "floor":
        return _by_remainder(a, b, formula=_floored_quotient, out=out)
    if rounding_mode is not None:
        return serve(_truncated_quotient, a, b, out=out) if rounding_mode == "trunc" else None
    if is_complex(a) or is_complex(b):
        return complexes.binary(complexes.quotient, a, b, out=out)
    return serve(quotient, a, b, out=out)


@_arithmetic("reciprocal")
def reciprocal(x: Tensor, *, out: Tensor | None = None) -> Served:
    return div(1.0, x, out=out)


def _is_opposed(rest: Term, b: Term) -> Term:
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def _signed_like_dividend(a: Term, b: Term, rest: Term) -> Term:
    return copysign(rest, a)


def _signed_like_divisor(a: Term, b: Term, rest: Term) -> Term:
    return where(_is_opposed(rest, b), rest + b, copysign(rest, a))


def _floored_quotient(a: Term, b: Term, rest: Term) -> Term:
    """As Python's."""
    rough = (a - rest) / b - where(_is_opposed(rest, b), 1, 0)
    whole = floor(rough)
    whole = where(rough.equals(0), copysign(0, a / b), where(rough - whole > 0.5, whole + 1, whole))
    return where(b.equals(0), a / b, whole)


def _exact_remainder(a: Any, b: Any, real: torch.dtype, device: torch.device) -> Tensor:
    """No rounding is left to a library's `fmod`. But on a CPU the quotient must be finite, so it goes in stages."""
    rest, divisor = (
        (x.to(device) if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64, device=device)).to(real)
        for x in (a, b)
    )
    rest, divisor, stage = rest.double(), divisor.double(), math.ldexp(1, 700)
    for each in (divisor * stage * stage, divisor * stage, divisor) if real == torch.float64 else (divisor,):
        rest = torch.fmod(rest, each)
    return rest.to(real)


@_arithmetic("fmod.Tensor", only_if=inexact, given={"formula": _signed_like_dividend})
@_arithmetic("remainder.Tensor", only_if=inexact, given={"formula": _signed_like_divisor})
@_arithmetic("remainder.Scalar_Tensor", only_if=inexact, given={"formula": _signed_like_divisor})
@_arithmetic("floor_divide", only_if=inexact, given={"formula": _floored_quotient})
def _by_remainder(a: Any, b: Any, *, formula: Formula, out: Tensor | None = None) -> Served:
    if is_complex(a) or is_complex(b):
        return None
    devices = [x.device for x in (a, b) if isinstance(x, Tensor) and (x.dim() or not x.is_cpu)] or [torch.device("cpu")]
    dtype = broadcasting.real_dtype_of((a, b))
    rest = native(_exact_remainder, a, b, torch.float64 if dtype == torch.float64 else torch.float32, devices[0])
    return serve(formula, a, b, rest, dtype=dtype, out=out)


def _operands_inexact(x: Tensor, a: Tensor, b: Tensor, **_: Any) -> bool:
    return inexact(x, a, b)


@_arithmetic("addcmul", only_if=_operands_inexact)
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1, out: Tensor | None = None) -> Served:
    return serve(added_product, x, a, b, value, out=out)


@_arithmetic("addcdiv")
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1, out: Tensor | None = None) -> Served:
    return serve(added_quotient, x, a, b, value, out=out) if is_float(a) or is_float(b) else None


@_arithmetic("lerp.Scalar")
@_arithmetic("lerp.Tensor")
def lerp(start: Tensor, end: Tensor, weight: Any, *, out: Tensor | None = None) -> Served:
    weighted = isinstance(weight, Tensor)
    if start.dtype != end.dtype or not is_float(start) or (weighted and weight.dim() and weight.dtype != start.dtype):
        return None
    return serve(interpolated, start, end, weight, out=out, casts=weighted)


def _copy(x: Term) -> Term:
    return x


def _square(x: Term) -> Term:
    return x * x


def _cube(x: Term) -> Term:
    return x * x * x


def _inverse(x: Term) -> Term:
    return 1 / x


def _inverse_square(x: Term) -> Term:
    return 1 / (x * x)


# PyTorch has these short ways too.
_PLAIN_POWERS: dict[float, Formula] = {
    1: _copy,
    2: _square,
    3: _cube,
    -1: _inverse,
    -2: _inverse_square,
    0.5: root,
    -0.5: inverse_root,
}


@_arithmetic("pow.Tensor_Scalar", only_if=inexact)
@_arithmetic("pow.Tensor_Tensor", only_if=inexact)
@_arithmetic("pow.Scalar", only_if=inexact)
def power(base: Any, exponent: Any, *, out: Tensor | None = None) -> Served:
    if not isinstance(base, Tensor):
        exponent = exponent.contiguous()  # as PyTorch's result is
    if isinstance(exponent, int | float) and (plain := _PLAIN_POWERS.get(exponent)):
        return serve(plain, base, out=out)
    return serve(powers.power, base, exponent, out=out)


def _to_places(x: Term, scale: Term) -> Term:
    return nearest(x * scale) / scale


def _to_multiples(x: Term, scale: Term) -> Term:
    return nearest(x / scale) * scale


@_arithmetic("round.decimals", only_if=first_inexact)
def round_to(x: Tensor, *, decimals: int, out: Tensor | None = None) -> Served:
    scale = float(f"1e{abs(decimals)}")
    return serve(_to_places if decimals >= 0 else _to_multiples, x, scale, out=out, casts=False)
