"""Orders that the program doesn't choose: of a directory's entries, and of tasks as they finish."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from samebits._patching import Patcher
from samebits.launcher import listing
from samebits.mode.rng import streams
from samebits.tools.record import hooks
from samebits.tools.record.places import Place
from samebits.tools.record.watch.draws import fingerprint

_patch = Patcher("recorder", "note the order of directory listings and of finished tasks")


def install() -> None:
    listing.install(_patch, _arrange)
    _patch.wrap("concurrent.futures", "as_completed", _as_completed)
    _patch.wrap("multiprocessing.pool", "Pool.imap_unordered", _imap_unordered)


def note_order(kind: str, place: Place | None, items: list[Any]) -> None:
    """The subject stands for the items, and the value for their order."""
    if len(items) > 1:
        hooks.note(kind, place, fingerprint(sorted(items)), fingerprint(items))


def _arrange(path: Any, entries: list[Any]) -> list[Any]:
    # Removing a folder lists it, in an order that can't matter.
    if hooks.session is None or streams.call_site()[0].partition(".")[0] in ("shutil", "tempfile", "importlib"):
        return entries
    place = hooks.users_line()
    if place is None:
        return entries
    if hooks.session.plan.vary == "listing" and streams.process is None:
        entries = entries[::-1]
    note_order("listing", place, [os.fsdecode(listing.name_of(entry)) for entry in entries])
    return listing.by_name(path, entries) if hooks.intervenes("listing", place) else entries


def _as_completed(original: Callable[..., Iterator[Any]], fs: Iterable[Any], timeout: Any = None) -> Iterator[Any]:
    place = hooks.users_line()
    hooks.note("completion", place, "as_completed")
    if hooks.intervenes("completion", place):
        return (done for future in dict.fromkeys(fs) for done in original([future], timeout))
    return original(fs, timeout)


def _imap_unordered(original: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    place = hooks.users_line()
    hooks.note("completion", place, "imap_unordered")
    if hooks.intervenes("completion", place):
        return pool.imap(*args, **kwargs)
    return original(pool, *args, **kwargs)
