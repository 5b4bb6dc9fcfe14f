"""Integers that record the arithmetic done with them, and the outcome of each comparison."""

import operator
import sys
import threading
from collections.abc import Callable
from enum import IntEnum
from types import FrameType
from typing import Any

# As in plan.h.
Operation = IntEnum("Operation", "CONSTANT GUARD ADD SUB MUL DIV MOD AND OR XOR LEFT RIGHT BITS LESS EQUAL", start=0)
_MOST_INSTRUCTIONS = 4096


class Unplannable(BaseException):
    """The call does something that a plan can't. Not an `Exception`, so that no handler on its way hides it."""


class _Thread(threading.local):
    program: "Program | None" = None  # during a dry run
    launches: list[Any] | None = None  # during the real call before one


thread = _Thread()


def needs_python(why: str) -> None:
    """Call this before a side effect, or before reading state that call.h doesn't know."""
    if thread.program is not None and dry_run() is not None:
        raise Unplannable(why)


def dry_run() -> "Program | None":
    """The dry run that made this call. A signal's handler or a finalizer may interrupt one, and is no part of it."""
    program, frame = thread.program, sys._getframe().f_back
    if program is None or program.collecting:
        return None
    while frame is not None and id(frame) != program.first_frame:
        if handles_signal(frame):
            return None
        frame = frame.f_back
    return program


def handles_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupted."""
    given = (x for value in frame.f_locals.values() for x in (value if type(value) is tuple else (value,)))
    return frame.f_back is not None and any(x is frame.f_back for x in given)


class Program:
    """Instructions on registers. The call's variables come first, and each instruction writes one more."""

    def __init__(self, values: list[int]) -> None:
        self.variables = [Size(self, at, value) for at, value in enumerate(values)]
        self.code: dict[tuple[int, int, int], int] = {}
        self.served: list[tuple[str, str]] = []  # for `usage`
        self.first_frame, self.collecting = 0, False

    def note_collection(self, phase: str, _: object) -> None:
        """For `gc.callbacks`."""
        if thread.program is self:
            self.collecting = phase == "start"

    def emit(self, operation: int, a: int, b: int) -> int:
        if len(self.code) > _MOST_INSTRUCTIONS:
            raise Unplannable("too much arithmetic")
        return self.code.setdefault((operation, a, b), len(self.variables) + len(self.code))

    def register(self, number: Any) -> int:
        if type(number) is Size:
            if number.program is not self:
                raise Unplannable("a size from another call")
            return number.at
        if not -(2**63) <= operator.index(number) < 2**63:
            raise Unplannable(f"{number} is not an int64")
        return self.emit(Operation.CONSTANT, operator.index(number), 0)

    def compute(self, operation: int, a: Any, b: Any, value: int) -> "Size":
        if not -(2**63) <= value < 2**63:
            raise Unplannable(f"{value} is not an int64")
        return Size(self, self.emit(operation, self.register(a), self.register(b)), value)


def value_of(number: Any) -> Any:
    """A number as it is in this call. Nothing may be decided by it."""
    return number.value if type(number) is Size else number


def _is_integer(other: Any) -> bool:
    return isinstance(other, int)


def _arithmetic(operation: int, function: Callable[[Any, Any], Any], neutral: int | None) -> tuple[Any, Any]:
    commutes = operation in (Operation.ADD, Operation.MUL, Operation.AND, Operation.OR, Operation.XOR)

    def forward(size: "Size", other: Any) -> Any:
        if not _is_integer(other):
            return function(int(size), other)
        if type(other) is not Size and (other == neutral or (other == 0 and operation == Operation.MUL)):
            return size if other == neutral else 0
        swap = commutes and type(other) is Size and other.at < size.at
        a, b = (other, size) if swap else (size, other)
        return size.program.compute(operation, a, b, function(size.value, value_of(other)))

    def reflected(size: "Size", other: Any) -> Any:
        if not _is_integer(other):
            return function(other, int(size))
        if commutes:
            return forward(size, other)
        return size.program.compute(operation, other, size, function(other, size.value))

    return forward, reflected


def _comparison(function: Callable[[Any, Any], bool], operation: int, swap: bool, negate: bool) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        if not _is_integer(other):
            return function(int(size), other) if isinstance(other, float) else NotImplemented
        outcome = function(size.value, value_of(other))
        foregone = other.at == size.at if type(other) is Size else abs(other) >= 2**63
        if not foregone:
            a, b = (other, size) if swap else (size, other)
            int(size.program.compute(operation, a, b, outcome != negate))
        return outcome

    return compare


def _fixed(function: Callable[..., Any]) -> Any:
    return lambda size, *others: function(int(size), *others)


class Size:
    """Not a subclass of int, whose value C code could read without leaving a guard."""

    __slots__ = ("at", "program", "value")

    def __init__(self, program: Program, at: int, value: int) -> None:
        self.program, self.at, self.value = program, at, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        """From here on, the plan holds only for this value."""
        self.program.emit(Operation.GUARD, self.at, value := int(self.value))
        return value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        raise Unplannable("a size as a key, where a cache could keep it")

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def bit_length(self) -> "Size":
        return self.program.compute(Operation.BITS, self, self, self.value.bit_length())

    __add__, __radd__ = _arithmetic(Operation.ADD, operator.add, 0)
    __sub__, __rsub__ = _arithmetic(Operation.SUB, operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(Operation.MUL, operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic(Operation.DIV, operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic(Operation.MOD, operator.mod, None)
    __and__, __rand__ = _arithmetic(Operation.AND, operator.and_, -1)
    __or__, __ror__ = _arithmetic(Operation.OR, operator.or_, 0)
    __xor__, __rxor__ = _arithmetic(Operation.XOR, operator.xor, 0)
    __lshift__, __rlshift__ = _arithmetic(Operation.LEFT, operator.lshift, 0)
    __rshift__, __rrshift__ = _arithmetic(Operation.RIGHT, operator.rshift, 0)
    __lt__ = _comparison(operator.lt, Operation.LESS, False, False)
    __gt__ = _comparison(operator.gt, Operation.LESS, True, False)
    __ge__ = _comparison(operator.ge, Operation.LESS, False, True)
    __le__ = _comparison(operator.le, Operation.LESS, True, True)
    __eq__ = _comparison(operator.eq, Operation.EQUAL, False, False)
    __ne__ = _comparison(operator.ne, Operation.EQUAL, False, True)
    __int__ = __index__
    __float__, __repr__, __format__ = _fixed(float), _fixed(repr), _fixed(format)
    __truediv__, __rtruediv__ = _fixed(operator.truediv), _fixed(lambda size, other: other / size)
    __pow__, __rpow__ = _fixed(pow), _fixed(lambda size, other: other**size)
