"""`samebits.precision`."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import jit, nn

from samebits.errors import SettingError
from samebits.mode import findings
from samebits.mode.pinning import Pin, end_interrupted_calls
from samebits.mode.precision import backward
from samebits.mode.precision import stack as precision_stack
from samebits.mode.settings import checked_precision
from samebits.runtime import graphs
from samebits.runtime.flags import uncompiled

_F = TypeVar("_F", bound=Callable[..., Any])


class precision:
    """Choose how float32 products are computed: "ieee" in full, or "tf32" with a 10-bit mantissa where a GPU can.

    As a block it covers what runs inside. As a decorator, or through `pin`, it covers the call's backward pass too.
    It nests and restores. The switches belong to the process, so other threads see the choice while it lasts.

    Args:
        every: The choice for all three kinds.
        matmul: For matrix products and Triton's `tl.dot`. "ieee" also makes half types accumulate in float32.
        conv: For convolutions.
        rnn: For cuDNN's recurrent layers.
    """

    _used = True

    def __init__(
        self, every: str | None = None, /, *, matmul: str | None = None, conv: str | None = None, rnn: str | None = None
    ) -> None:
        if callable(every):
            raise TypeError('As a decorator, precision needs its choice: write @samebits.precision("ieee").')
        every = checked_precision("precision", every)
        given = {"matmul": matmul, "conv": conv, "rnn": rnn}
        self._choice = {kind: v for kind in given if (v := checked_precision(kind, given[kind]) or every)}
        if not self._choice:
            raise SettingError('precision() was given no choice. Write precision("ieee"), or precision(conv="tf32").')
        self._held: list[tuple[int, precision_stack.Held]] = []
        self._used = False

    @uncompiled
    def __enter__(self) -> None:
        self._used = True
        end_interrupted_calls()
        self._held.append((threading.get_ident(), precision_stack.hold(self._choice)))

    @uncompiled
    def __exit__(self, *_: object) -> None:
        end_interrupted_calls()
        held = self._held[:]
        mine = next((pair for pair in reversed(held) if pair[0] == threading.get_ident()), held[-1])
        self._held.remove(mine)
        precision_stack.release(mine[1])

    def __call__(self, function: _F) -> _F:
        self._used = True
        if isinstance(function, nn.Module):
            raise TypeError("For a module, write samebits.precision(...).pin(module).")
        suspends = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if inspect.isclass(function) or not callable(function) or any(test(function) for test in suspends):
            raise TypeError(f"precision can't decorate {function!r}. Use `with samebits.precision(...):` inside it.")

        @functools.wraps(function)
        @uncompiled
        def call(*args: Any, **kwargs: Any) -> Any:
            first = graphs.next_node_number()
            with self:
                result = function(*args, **kwargs)
            backward.apply(backward.results_of(result, [*args, *kwargs.values()]), first, self._choice)
            return result

        return cast(_F, call)

    def pin(self, module: nn.Module) -> Pin:
        """Give every call of a module this precision, forward and backward. The result's `remove()` undoes it."""
        self._used = True
        if not isinstance(module, nn.Module):
            raise TypeError(f"pin takes an nn.Module, not {module!r:.60}. Use precision as a decorator for a function.")
        if isinstance(module, jit.ScriptModule):
            raise TypeError("A TorchScript module takes no pin. Call it in a function that precision decorates.")
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise TypeError(f"A {type(module).__name__} is never called, so a pin would do nothing. Pin its members.")
        return Pin(module, self._choice)

    def __del__(self) -> None:
        if not self._used:
            findings.warn("samebits.precision() did nothing, since it was never entered. Write `with` before it.")
