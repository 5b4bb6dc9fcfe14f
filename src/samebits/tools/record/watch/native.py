"""Calls of libraries that hand data over from native code in an order that changes from run to run."""

import sys
from functools import partial
from types import FrameType
from typing import Any

from samebits._patching import Function, Patcher
from samebits.tools.record import hooks, places, state

_patch = Patcher("recorder", "note results whose order changes from run to run")
# Methods of polars, and the `maintain_order` that fixes the order. Those with None have their result sorted.
_POLARS: dict[str, dict[str, object]] = {
    "DataFrame": {"group_by": True, "unique": True, "join": "left_right"},
    "LazyFrame": {"group_by": True, "unique": True, "join": "left_right"},
    "Series": {"unique": True, "value_counts": None, "mode": None},
    "Expr": {"unique": True, "value_counts": None, "mode": None},
}


def install() -> None:
    _patch.wrap("tokenizers", "Tokenizer.get_vocab", _vocabulary)
    for kind, methods in _POLARS.items():
        for name, keep in methods.items():
            _patch.wrap("polars", f"{kind}.{name}", partial(_polars, name, keep))


def _polars(name: str, keep: object, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    place = hooks.users_line()
    if place is None or kwargs.get("maintain_order") not in (None, False, "none"):
        return original(*args, **kwargs)
    hooks.note("native", place, "polars", name)
    fixed = hooks.intervenes("native", place)
    # Its methods call one another.
    with state.unwatched():
        if fixed and keep is not None:
            kwargs["maintain_order"] = keep
        result = original(*args, **kwargs)
        if fixed and keep is None:
            return result.sort(result.columns) if hasattr(result, "columns") else result.sort()
    return result


def _vocabulary(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    vocabulary = original(*args, **kwargs)
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("get_vocab", "vocab") and places.is_librarys_frame(frame):
        frame = frame.f_back
    # A library that calls it for itself only looks words up, so the order doesn't matter.
    if frame is None or not places.is_users_frame(frame) or (place := hooks.users_line()) is None:
        return vocabulary
    hooks.note("native", place, "tokenizers", "get_vocab")
    fixed = hooks.intervenes("native", place)
    return dict(sorted(vocabulary.items(), key=lambda item: item[1])) if fixed else vocabulary
