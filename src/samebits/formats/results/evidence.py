"""What one run's clock and names were. Only this can show that a value is a time or a name of the run."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from time import localtime, monotonic, perf_counter, time  # Bound now, before the recorder wraps them.
from typing import Any

from samebits.formats.results.durations import CHANCE, EXACT, FLOAT32, Durations, Site

_MOST_SITES = 128
_MOST_READINGS = 10_000
# The clock that stamps files lags a little.
_SLACK = 0.02
_CLOCKS = {"time": time, "monotonic": monotonic, "perf_counter": perf_counter}
_SCALES = (1.0, 1e3, 1e6, 1e9)


class Evidence:
    """Memory is bounded: it keeps 128 sites of each clock, and the first and the last 10,000 readings of each."""

    def __init__(self) -> None:
        # Process ids, uuids, temporary names.
        self.names: set[str] = set()
        self.utc_offset: int = localtime().tm_gmtoff
        self._windows = {name: [now(), now()] for name, now in _CLOCKS.items()}
        self._open = True
        # By clock; in evidence that was joined, by "process:clock".
        self._sites: dict[str, dict[Hashable, Site]] = {}
        self._files: dict[Hashable, int] = {}
        self._durations = Durations()
        self._behind = False
        self._lowest = self._lowest_reading()

    def read_clock(self, clock: str, value: float, site: Hashable) -> None:
        """Note that the program read a clock at a line: seconds, or an int under a name that ends in `_ns`.

        If the site has a `file`, durations within one file count as the likelier ones.
        """
        self._behind = True
        try:
            known = self._sites[clock][site]
        except KeyError:
            sites = self._sites.setdefault(clock, {})
            if len(sites) < _MOST_SITES:
                file = self._files.setdefault(getattr(site, "file", None), len(self._files))
                sites[site] = Site(value, [value], file)
            return
        known.readings.append(value)
        if len(known.readings) > 2 * _MOST_READINGS:
            del known.readings[:_MOST_READINGS]
            known.dropped += _MOST_READINGS

    def window(self, clock: str = "time") -> tuple[float, float]:
        """When the run began and ended. Until `dump`, it ends now."""
        start, end = self._windows[clock]
        return start - _SLACK, (_CLOCKS[clock]() if self._open else end) + _SLACK

    def is_time(self, value: float | int, *, float32: bool = False) -> bool:
        """Whether a number is a reading of this run's clock, a duration between two noted readings, or a rate.

        Durations, with their running sums and means, are looked up among the latest 200,000 or more. For a rate (an
        integer over a duration, or the reverse) only the latest 16 are tried, which keeps a miss to microseconds.
        For rounded numbers there is `are_times`, which is slower.
        """
        if not 0 < value < 1e20:
            return False
        tolerance = FLOAT32 if float32 else EXACT
        whole = value % 1 == 0
        if value >= self._lowest and self._is_reading(value, value * tolerance if float32 else float(whole)):
            return True
        # Round numbers are the program's constants, and would match by chance.
        if not self._sites or (value < 10_000 if whole else value < 1000 and value * 64 % 1 == 0):
            return False
        durations = self._caught_up()
        if durations.holds(value, tolerance, whole and not float32):
            return True
        return not whole and value * 1e4 % 1 != 0 and durations.recent_rate(value, tolerance)

    def are_times(self, values: Sequence[float], errors: Sequence[float]) -> bool:
        """Whether all numbers of a column are times, each known to within an error, and chance is no explanation."""
        if not values or not all(0 <= value < 1e20 for value in values):
            return False
        pairs = list(zip(values, errors, strict=True))
        if all(value >= self._lowest and self._is_reading(value, error) for value, error in pairs):
            return True
        if not self._sites or not any(values):
            return False
        durations = self._caught_up()
        if len(values) > 1 and durations.explain_series(values, errors):
            return True
        explained = (
            value and ((error <= value * 1e-9 and self.is_time(value)) or durations.explain(value, error))
            for value, error in pairs
        )
        # A short column is gone through to its end, since each of its numbers may explain a rate in the next.
        return all(list(explained) if len(pairs) <= 16 else explained)

    def next_file(self) -> None:
        """Numbers may bear each other out in `are_times`, but only those of one file."""
        self._durations.forget_suspects()

    @property
    def learnt(self) -> int:
        """It goes up when `are_times` finds a rounded duration, which may explain numbers that it turned down."""
        return self._durations.confirmed

    def _lowest_reading(self) -> float:
        return min(start for start, _ in self._windows.values()) * (1 - FLOAT32) - 2

    def _is_reading(self, value: float, error: float) -> bool:
        for clock in _CLOCKS:
            start, end = self.window(clock)
            for scale in _SCALES:
                if not start * scale - error <= value <= end * scale + error:
                    continue
                # The monotonic clocks count from the machine's start, so they may be as small as a loss.
                if end - start + 2 * error / scale < start * CHANCE / 10:
                    return True
                if error < value * CHANCE**3 and self._was_read(value / scale, error / scale + value / scale * EXACT):
                    return True
        return False

    def _was_read(self, seconds: float, error: float) -> bool:
        for ticks, sites in self._clocks():
            for site in sites:
                at = bisect_left(site.readings, (seconds - error) * ticks)
                if any(abs(reading / ticks - seconds) <= error for reading in site.readings[at : at + 1]):
                    return True
        return False

    def _clocks(self) -> list[tuple[float, list[Site]]]:
        # Copied in one step each, since other threads may add to them.
        return [
            (1e9 if name.endswith("_ns") else 1.0, list(sites.values())) for name, sites in list(self._sites.items())
        ]

    def _caught_up(self) -> Durations:
        if self._behind:
            self._behind = False
            self._durations.update(self._clocks())
        return self._durations

    def dump(self) -> dict[str, Any]:
        """What `load` takes, fit for JSON. It ends the run's window. It holds the names, so keep it out of traces."""
        for name, window in self._windows.items():
            window[1] = _CLOCKS[name]()
        self._open = False
        return {
            "windows": {name: list(window) for name, window in self._windows.items()},
            "utc_offset": self.utc_offset,
            "names": sorted(self.names),
            "readings": {
                clock: [[site.first, list(site.readings), site.file] for site in list(sites.values())]
                for clock, sites in list(self._sites.items())
            },
        }

    @classmethod
    def load(cls, dumps: Iterable[dict[str, Any]]) -> Evidence:
        """The evidence of all the processes of one run."""
        joined, all_dumps = cls(), list(dumps)
        joined._open, joined._behind = False, True
        for process, dump in enumerate(all_dumps):
            joined.names.update(dump["names"])
            joined.utc_offset = dump["utc_offset"]
            for clock, sites in dump["readings"].items():
                joined._sites[f"{process}:{clock}"] = {at: Site(*site) for at, site in enumerate(sites)}
        for clock in _CLOCKS:
            ends = [end for dump in all_dumps for end in dump["windows"][clock]] or [0.0]
            joined._windows[clock] = [min(ends), max(ends)]
        joined._lowest = joined._lowest_reading()
        return joined
