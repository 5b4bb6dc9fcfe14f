"""Records the operations that a function makes on symbolic values."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

# Integers are as wide as the reals, and wrap around.
Kind = Literal["real", "integer", "truth"]


class Step(NamedTuple):
    """Its operands are the places of earlier steps. An "input" has its own place as its value."""

    op: str
    kind: Kind
    operands: tuple[int, ...] = ()
    value: float = 0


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

    def bits(self) -> Term:
        return self.apply("bits", "integer", self)

    def as_real(self) -> Term:
        """The real that has this integer's bits."""
        return self.apply("as_real", "real", self)

    def to_real(self) -> Term:
        """The real that has this integer's value."""
        return self.apply("to_real", "real", self)


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    return condition.apply("where", "real", condition, a, b)


def multiply_add(a: Term, b: Term | float, c: Term | float) -> Term:
    """Rounded once in float32, and twice in float64."""
    return a * b + c if a.wide else a.apply("fma", "real", a, b, c)


@cache
def steps_of(function: Callable[..., Any], wide: bool) -> tuple[Step, ...]:
    """The inputs come first, and the result last."""
    steps: list[Step] = []
    result = function(
        *(Term(steps, wide, Step("input", "real", value=at)) for at in range(function.__code__.co_argcount))
    )
    return tuple(steps[: result.place + 1])
