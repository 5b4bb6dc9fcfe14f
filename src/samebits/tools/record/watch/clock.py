"""Readings of the clock and of the process id. They are the evidence for calling a value a time, or a seed volatile."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from samebits._patching import Patcher
from samebits.mode.settings import current_rank
from samebits.tools.record import hooks, places, state
from samebits.tools.record.places import Place

_patch = Patcher("recorder", "note and replay readings of the clock and the process id")
_CLOCKS = [name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
# Replayed seconds are multiples of this, so that shifting them changes no bit of a duration.
_TICK = 2.0**-20
_MOST_REPLAYED = 1_000_000
_MODULI = (2**128, 2**64, 2**63, 2**32, 2**32 - 1, 2**31, 2**31 - 1)
# What a script may add to a reading to make a seed, such as its rank.
_MOST_ADDED = 64
# The latest reading at each of the user's lines, oldest first.
_latest: dict[Place, float] = {}


def install() -> None:
    for name in _CLOCKS:
        _patch.wrap_builtin(time, name, partial(_read, name))
    _patch.wrap_builtin(os, "getpid", _process_id)
    _patch.rebind(time, _CLOCKS, _is_users_module)


def _is_users_module(names: dict[str, Any]) -> bool:
    return names.get("__name__") in ("__main__", "timeit") or places.is_users(str(names.get("__file__") or "<>"))


def _read(clock: str, original: Callable[[], Any]) -> Any:
    value = original()
    if hooks.session is None or state.is_compiling() or state.thread.muted:
        return value
    # A partial has no frame.
    return _reading(clock, value, sys._getframe(2))


def _reading(clock: str, value: Any, frame: FrameType) -> Any:
    session, users = hooks.session, places.is_users_frame(frame)
    if session is None or not (users or places.is_librarys_frame(frame)):
        return value
    place = places.at(frame.f_code.co_filename, frame.f_lineno or 0)
    if replay is not None and not session.helper and threading.current_thread() is threading.main_thread():
        value = replay.next(clock, place, value)
    with session.lock:
        if clock != "datetime":
            session.evidence.read_clock(clock, value, place)
    # A library may read it as it is imported.
    if not session.reads_clock and (users or hooks.users_line() is not None):
        session.reads_clock = True
        hooks.note("timed", place)
    if users:
        _remember(place, value / 1e6 if clock == "datetime" else value)
        hooks.note("clock", place, most=1)
    return value


def _process_id(original: Callable[[], int]) -> int:
    value = original()
    if hooks.session is not None and not state.is_compiling() and places.is_users_frame(frame := sys._getframe(2)):
        _remember(places.at(frame.f_code.co_filename, frame.f_lineno or 0), value)
    return value


def _remember(place: Place, value: float) -> None:
    _latest.pop(place, None)
    _latest[place] = value


def read_date(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`datetime.now`, which no hook can reach, as the user's rewritten code calls it."""
    now = method(*args, **kwargs)
    if not isinstance(now, datetime):
        return now
    microseconds = round(now.timestamp() * 1e6)
    return now + timedelta(microseconds=_reading("datetime", microseconds, sys._getframe(1)) - microseconds)


def origin_of(seed: object) -> Place | None:
    """The line whose reading gives this seed, in some unit and cut to size."""
    for place, value in reversed(list(_latest.items())):
        if isinstance(seed, int):
            whole = [int(value * 10**power) for power in (0, 3, 4, 6, 7, 9)]
            if any((seed - number) % modulus < _MOST_ADDED for number in whole for modulus in _MODULI):
                return place
            if seed > _MOST_ADDED and any(number % 10**digits == seed for number in whole for digits in range(4, 11)):
                return place
        elif isinstance(seed, float) and seed == value:
            return place
    return None


class Replay:
    """The first run to name a log writes its readings there. Later ones get those readings, line by line."""

    def __init__(self, log: str, depth: int, shifted: bool) -> None:
        self._path = Path(f"{log}-{current_rank()}-{depth}.json")
        self._writing = not self._path.exists()
        self._readings: dict[str, list[Any]] = {} if self._writing else json.loads(self._path.read_bytes())
        self._shifted, self._count = shifted, 0
        self._taken: dict[str, int] = {}
        # For each clock: what is added to logged readings, and how far the last one was from the real clock.
        self._shifts: dict[str, Any] = {}
        self._leads: dict[str, Any] = {}

    def next(self, clock: str, place: Place, real: Any) -> Any:
        real = real // _TICK * _TICK if isinstance(real, float) else real
        key = f"{clock} {place.file}:{place.line}"
        readings = self._readings.setdefault(key, [])
        if self._writing:
            self._count += 1
            if self._count <= _MOST_REPLAYED:
                readings.append(real)
            return real
        at = self._taken[key] = self._taken.get(key, -1) + 1
        if at < len(readings):
            shift = self._shifts.setdefault(clock, real - readings[at]) if self._shifted else 0
            self._leads[clock] = lead = readings[at] + shift - real
            # No reading may lie in the future, or it wouldn't count as one of this run.
            if self._shifted and lead > 0 and not clock.startswith("process"):
                time.sleep(lead / (1e6 if clock == "datetime" else 1e9 if clock.endswith("_ns") else 1))
        return real + self._leads.get(clock, 0)

    def close(self) -> None:
        if self._writing and self._readings:
            self._path.write_text(json.dumps(self._readings))


replay: Replay | None = None
