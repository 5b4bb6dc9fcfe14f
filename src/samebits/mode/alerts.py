"""PyTorch's alerts about ops with no deterministic path: its error gains our remedy, its warning is seen once per op.

Both come from C++ and offer no hook, so they are caught where Python passes them on.
"""

import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from samebits.errors import UnsupportedError
from samebits.runtime import flags

_ALERT = re.compile(r"(?P<op>[^\n]+?) does not have a deterministic implementation, but you set")
_REMEDY = (
    "samebits: this op has no repeatable kernel, so the mode stopped it. Use another op, or run this one on the CPU if "
    "it is a GPU op. To let it vary and have it listed in the report, pass warn_only=True to samebits.reproducible(), "
    "or --warn-only to samebits run."
)


def refuse(op: str, remedy: str) -> None:
    """Raise an alert of our own. Under `warn_only` it is in PyTorch's words, so that it is seen once and listed."""
    if not flags.warn_only():
        raise UnsupportedError(f"{op} does not have a deterministic implementation. {remedy}")
    warnings.warn(f"{op} does not have a deterministic implementation, but you set warn_only. {remedy}", stacklevel=2)


def add_remedy(error: BaseException | None) -> None:
    """Put our remedy in the message of PyTorch's error, if this is one or came from one."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = error.args[0] if isinstance(error, RuntimeError) and len(error.args) == 1 else None
        if isinstance(text, str) and "not have a deterministic implementation" in text and "--warn-only" not in text:
            error.args = (f"{text}\n{_REMEDY}",)
        error = error.__cause__ or error.__context__


class _Matcher:
    """Stands where a warnings filter has its regular expression, and so sees each warning before any other filter."""

    pattern = _ALERT.pattern

    def __init__(self, on_op: Callable[[str], bool]) -> None:
        self.on_op = on_op

    def match(self, text: str) -> bool:
        alert = _ALERT.match(text)
        return alert is not None and self.on_op(alert["op"])

    def __reduce__(self) -> tuple[Any, ...]:
        # scikit-learn sends the filters to its workers.
        return re.compile, ("(?!)",)


def watch(on_op: Callable[[str], bool]) -> ExitStack:
    """Watch until the result is closed. `on_op` gets each op that PyTorch warns of; True hides the warning."""
    undo = ExitStack()
    _watch_warnings(undo, on_op)
    _before(undo, sys, "excepthook", lambda kind, error, *_: add_remedy(error))
    _before(undo, threading, "excepthook", lambda args: add_remedy(args.exc_value))
    # Loggers, multiprocessing and torchrun format the error themselves.
    _before(undo, traceback.TracebackException, "__init__", _on_format)
    _watch_notebook(undo)
    return undo


def _on_format(_: object, exc_type: object = None, exc_value: BaseException | None = None, *a: Any, **k: Any) -> None:
    if isinstance(exc_value, BaseException):
        add_remedy(exc_value)


def _before(undo: ExitStack, owner: Any, name: str, action: Callable[..., object]) -> None:
    original = getattr(owner, name)

    def hook(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    def unhook() -> None:
        # A hook that someone has put on top since must stay.
        if getattr(owner, name) is hook:
            setattr(owner, name, original)

    setattr(owner, name, hook)
    undo.callback(unhook)


def _watch_warnings(undo: ExitStack, on_op: Callable[[str], bool]) -> None:
    entry = ("ignore", _Matcher(on_op), UserWarning, None, 0)
    module: Any = warnings

    def filters() -> list[Any]:
        return module._get_filters() if hasattr(module, "_get_filters") else module.filters  # type: ignore[no-any-return]

    def remove() -> None:
        with suppress(ValueError):
            filters().remove(entry)

    def go_first() -> None:
        if filters()[:1] != [entry]:
            remove()
            filters().insert(0, entry)

    # Scripts often ignore all warnings, which must not empty the report's list. Python calls this after any change.
    changed = next(name for name in ("_filters_mutated_lock_held", "_filters_mutated") if hasattr(warnings, name))
    undo.callback(remove)
    _before(undo, warnings, changed, go_first)
    # It also makes Python forget which warnings it has shown, which it would not pass to the filters again.
    module._filters_mutated()


def _watch_notebook(undo: ExitStack) -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        _before(undo, shell, "showtraceback", lambda *args, **kwargs: add_remedy(sys.exception()))
