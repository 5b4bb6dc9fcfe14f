"""PyTorch's alerts about ops with no deterministic path: its error gains our remedy, its warning is seen once per op.

Both come from C++. The error gets the remedy in the override that passed the call on, if the op has one, and otherwise
as it leaves a block or a callback. Under `set_seed` and the launcher it is printed if the error ends the process.
"""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from samebits._patching import Patcher
from samebits.errors import UnsupportedError
from samebits.runtime import flags

_ALERT = re.compile(r"(?P<op>[^\n]+?) does not have a deterministic implementation, but you set")
_REMEDY = (
    "samebits: this op has no repeatable kernel, so the mode stopped it. Use another op, or run this one on the CPU if "
    "it is a GPU op. To let it vary and have it listed in the report, pass warn_only=True to samebits.reproducible(), "
    "or --warn-only to samebits run."
)
_warnings: Any = warnings
_filter: tuple[object, ...] | None = None


def refuse(op: str, remedy: str) -> None:
    """Raise an alert of our own. Under `warn_only` it is in PyTorch's words, so that it is seen once and listed."""
    if not flags.warn_only():
        raise UnsupportedError(f"{op} does not have a deterministic implementation. {remedy}")
    warnings.warn(f"{op} does not have a deterministic implementation, but you set warn_only. {remedy}", stacklevel=2)


def add_remedy(error: BaseException | None) -> bool:
    """Put our remedy in the message of PyTorch's error, if this is one or came from one. Says whether it did."""
    seen, added = set(), False
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = error.args[0] if isinstance(error, RuntimeError) and len(error.args) == 1 else None
        if isinstance(text, str) and "not have a deterministic implementation" in text and "--warn-only" not in text:
            error.args, added = (f"{text}\n{_REMEDY}",), True
        error = error.__cause__ or error.__context__
    return added


def print_remedy_at_exit() -> None:
    """For an uncaught error, whose traceback Python has just printed."""
    if add_remedy(getattr(sys, "last_value", None)):
        print(_REMEDY, file=sys.stderr)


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


def watch(on_op: Callable[[str], bool] | None) -> None:
    """`on_op` gets each op that PyTorch warns of; True hides the warning. None ends the watching."""
    global _filter
    if on_op is None:
        _remove_filter()
        _filter = None
    elif _filter is None:
        _keep_filter_first()
        _filter = ("ignore", _Matcher(on_op), UserWarning, None, 0)
        # It also makes Python forget which warnings it has shown, which it would not pass to the filters again.
        _warnings._filters_mutated()


def _filters() -> Any:
    return _warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters


def _remove_filter() -> None:
    with suppress(ValueError):
        _filters().remove(_filter)


@functools.cache
def _keep_filter_first() -> None:
    """Scripts often ignore all warnings, which must not empty the report's list."""

    def changed(original: Callable[[], None]) -> None:
        if _filter is not None and _filters()[:1] != [_filter]:
            _remove_filter()
            _filters().insert(0, _filter)
        original()

    # Python calls this after any change to the filters.
    name = next(name for name in ("_filters_mutated_lock_held", "_filters_mutated") if hasattr(warnings, name))
    Patcher("mode", "list the ops that PyTorch warns of, whatever the filters").wrap(warnings, name, changed)
