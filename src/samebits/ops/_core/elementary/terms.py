"""Records the operations that a formula makes on symbolic values.

A formula is a function of real `Term`s that returns one, or a tuple of them. What it records is cached by the function
object, so define it once and not for each call.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

# Integers are as wide as the reals, and wrap around.
Kind = Literal["real", "integer", "truth"]


class Step(NamedTuple):
    """Its operands are the places of earlier steps. An "input" has its own place as its value."""

    op: str
    kind: Kind
    operands: tuple[int, ...] = ()
    value: float = 0


class Trace(NamedTuple):
    """The inputs are the first steps. `results` has places."""

    steps: tuple[Step, ...]
    inputs: int
    results: tuple[int, ...]


def _operator(op: str, kind: Kind | None = None, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    def apply(self: Term, other: Term | float) -> Term:
        return self.apply(op, kind or self.kind, *((other, self) if swapped else (self, other)))

    return apply


class Term:
    """A value in float32, or in float64 if it is `wide`. A number that meets one is rounded to its type first."""

    def __init__(self, steps: list[Step], wide: bool, step: Step) -> None:
        self.steps, self.wide, self.kind, self.place = steps, wide, step.kind, len(steps)
        steps.append(step)

    def apply(self, op: str, kind: Kind, *operands: Term | float) -> Term:
        places = tuple((x if isinstance(x, Term) else self.constant(x)).place for x in operands)
        return Term(self.steps, self.wide, Step(op, kind, places))

    def constant(self, value: float) -> Term:
        if self.kind == "integer":
            return Term(self.steps, self.wide, Step("constant", "integer", value=value))
        return Term(self.steps, self.wide, Step("constant", "real", value=self.rounded(value)))

    def rounded(self, value: float) -> float:
        return float(value if self.wide else struct.unpack("f", struct.pack("f", value))[0])

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __gt__, equals = _operator("<", "truth"), _operator(">", "truth"), _operator("==", "truth")
    __le__, __ge__, differs = _operator("<=", "truth"), _operator(">=", "truth"), _operator("!=", "truth")

    def __invert__(self) -> Term:
        return self.apply("~", self.kind, self)

    def __neg__(self) -> Term:
        return 0 - self if self.kind == "integer" else (self.bits() ^ self.constant(-0.0).bits()).as_real()

    def __abs__(self) -> Term:
        return (self.bits() & ~self.constant(-0.0).bits()).as_real()

    def __bool__(self) -> bool:
        raise TypeError("A Term has no value while its formula is recorded. Use `where`, `&`, `|` and `~`.")

    def __eq__(self, other: object) -> bool:
        raise TypeError("Compare Terms with `equals` and `differs`.")

    def bits(self) -> Term:
        return self.apply("bits", "integer", self)

    def as_real(self) -> Term:
        """The real that has this integer's bits."""
        return self.apply("as_real", "real", self)

    def to_real(self) -> Term:
        """The real that has this integer's value."""
        return self.apply("to_real", "real", self)


Formula = Callable[..., Term | tuple[Term, ...]]


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    """Between two numbers it picks a real."""
    like = a if isinstance(a, Term) else b if isinstance(b, Term) else condition
    assert condition.kind == "truth" and (like is condition or like.kind != "truth")
    return like.apply("where", "integer" if like.kind == "integer" else "real", condition, a, b)


def multiply_add(a: Term, b: Term | float, c: Term | float) -> Term:
    """Rounded once in float32, and twice in float64."""
    return a * b + c if a.wide else a.apply("fma", "real", a, b, c)


def sqrt(x: Term) -> Term:
    """Correctly rounded."""
    return x.apply("sqrt", "real", x)


def is_nan(x: Term) -> Term:
    return x.differs(x)


def is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def signbit(x: Term) -> Term:
    return x.bits() < 0


def copysign(size: Term | float, sign: Term) -> Term:
    size = size if isinstance(size, Term) else sign.constant(size)
    return (abs(size).bits() | (sign.bits() & sign.constant(-0.0).bits())).as_real()


def maximum(a: Term, b: Term | float) -> Term:
    """NaN if either is, and 0 is above -0."""
    b = b if isinstance(b, Term) else a.constant(b)
    return where(a.equals(b), (a.bits() & b.bits()).as_real(), where((b > a) | is_nan(b), b, a))


def minimum(a: Term, b: Term | float) -> Term:
    """NaN if either is, and -0 is below 0."""
    b = b if isinstance(b, Term) else a.constant(b)
    return where(a.equals(b), (a.bits() | b.bits()).as_real(), where((b < a) | is_nan(b), b, a))


def nearest(x: Term) -> Term:
    """The nearest whole number, with ties to even."""
    size, whole = abs(x), float(1 << (52 if x.wide else 23))
    return where(size < whole, copysign(size + whole - whole, x), x)


def floor(x: Term) -> Term:
    whole = nearest(x)
    return where(whole > x, whole - 1, whole)


def trunc(x: Term) -> Term:
    return copysign(floor(abs(x)), x)


@cache
def trace(formula: Formula, wide: bool) -> Trace:
    steps: list[Step] = []
    inputs = formula.__code__.co_argcount
    found = formula(*(Term(steps, wide, Step("input", "real", value=at)) for at in range(inputs)))
    results = found if isinstance(found, tuple) else (found,)
    assert all(x.kind == "real" for x in results), f"{formula.__name__} must return reals"
    places = tuple(x.place for x in results)
    return Trace(tuple(steps[: max(inputs, max(places) + 1)]), inputs, places)
