"""The durations that a program can have computed from its readings of the clock, and the search among them."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

# A match counts only if it would come about by chance less often than this.
CHANCE = 0.01
# Relative errors: of sums taken in another order, and of a few roundings to float32.
EXACT, FLOAT32 = 1e-14, 1.2e-7

_UNITS = (1.0, 1e3, 1e6, 1e9, 1 / 60, 1 / 3600)
_BUCKETS_PER_E = 2.0**20
_SHIFTS = tuple((unit, math.log(unit) * _BUCKETS_PER_E) for unit in _UNITS)
_MOST_DURATIONS = 200_000
_MOST_RECENT = 16
_MOST_SCANNED = 400
_MOST_SUSPECTS = 64


@dataclass
class Site:
    """One line's readings of one clock, oldest first. Old ones are dropped, all but `first`."""

    first: float
    readings: list[float]
    # Equal for the sites of one source file.
    file: int = 0
    dropped: int = 0
    indexed: int = field(default=0, compare=False)


class Durations:
    """A series holds the durations from one site to another, in seconds.

    For two sites of one file there are also the times since the first reading, and the running sums and means.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[Hashable, str], list[float]] = {}
        self._totals: dict[Hashable, tuple[float, int]] = {}
        self._buckets: dict[int, list[float]] = {}
        self._count = 0
        self._recent: list[float] = []
        self._tiers: list[list[float]] | None = None
        # Durations that were found printed. Rates tend to be computed from the same ones.
        self._printed: list[float] = []
        # Printed numbers, each with the durations that it may be, among too many to tell. A rate of one settles it.
        self._suspected: deque[tuple[float, list[float]]] = deque(maxlen=16)
        self._borne_out: set[float] = set()
        self.confirmed = 0
        self._nearby: set[Hashable] = set()

    def update(self, clocks: Sequence[tuple[float, Sequence[Site]]]) -> None:
        """Take in the new readings of some clocks, each given with its ticks per second."""
        behind = [
            (new, site, ticks, sites)
            for ticks, sites in clocks
            for site in sites
            if (new := site.dropped + len(site.readings) - site.indexed)
        ]
        room, newest = _MOST_DURATIONS, []
        # Sites that are seldom read come first, so that a polling loop doesn't take their room.
        for done, (new, end, ticks, sites) in enumerate(sorted(behind, key=lambda entry: entry[0])):
            end.indexed += new
            taken = max(1, min(new, room // (len(behind) - done) // (2 * len(sites))))
            before = self._count
            for start in sites:
                newest += self._extend(start, end, min(taken, len(end.readings)), ticks)
            room -= self._count - before
        newest.sort(key=lambda entry: entry[0])
        self._recent = list(dict.fromkeys([duration for _, duration in newest] + self._recent))[:_MOST_RECENT]
        self._tiers = None
        if self._count > 2 * _MOST_DURATIONS:
            self._forget_older_half()

    def _extend(self, start: Site, end: Site, taken: int, ticks: float) -> list[tuple[int, float]]:
        """Returns the newest durations, each with a rank that is lower the likelier a program is to use it."""
        earlier, later = start.readings, end.readings[-taken:]
        steps = [(now - earlier[at - 1]) / ticks for now in later if (at := bisect_left(earlier, now))]
        if not steps:
            return []
        key, nearby = (id(start), id(end)), start.file == end.file
        self._add((key, "latest"), steps)
        if not nearby:
            return [(3, steps[-1])]
        self._nearby.add(key)
        total, count = self._totals.get(key, (0.0, 0))
        sums = list(accumulate(steps, initial=total))[1:]
        self._totals[key] = sums[-1], count + len(steps)
        if len(earlier) == 1:
            return [(1, steps[-1])]
        elapsed = [(now - start.first) / ticks for now in later if now > start.first]
        self._add((key, "first"), elapsed)
        self._add((key, "sum"), sums)
        self._add((key, "mean"), [value / n for n, value in enumerate(sums, count + 1)])
        return [(0, steps[-1]), (2, sums[-1]), *((4, duration) for duration in elapsed[-1:])]

    def _add(self, key: tuple[Hashable, str], durations: list[float]) -> None:
        self._series.setdefault(key, []).extend(durations)
        self._count += len(durations)
        buckets, log = self._buckets, math.log
        for duration in durations:
            if duration > 0:
                buckets.setdefault(int(log(duration) * _BUCKETS_PER_E), []).append(duration)

    def _forget_older_half(self) -> None:
        old, self._series, self._buckets, self._count = self._series, {}, {}, 0
        for key, series in old.items():
            self._add(key, series[len(series) // 2 :])

    def holds(self, value: float, tolerance: float, whole: bool = False) -> bool:
        """Whether `value` is a duration in some unit, to a relative tolerance. A whole number must be nanoseconds."""
        place, buckets = math.log(value) * _BUCKETS_PER_E, self._buckets
        reach = tolerance * _BUCKETS_PER_E + 1e-6
        for unit, shift in _SHIFTS[3:4] if whole else _SHIFTS:
            low, high = int(place - shift - reach), int(place - shift + reach)
            if low in buckets or high in buckets:
                near = (*buckets.get(low, ()), *buckets.get(high, ()))
                if any(abs(duration * unit - value) <= tolerance * value for duration in near):
                    return True
        return False

    def recent_rate(self, value: float, tolerance: float) -> bool:
        """Whether `value` is an integer over one of the latest durations, or that duration over an integer."""
        # The larger the integer, the likelier is a chance match.
        largest = CHANCE / (20 * tolerance * _MOST_RECENT)
        # Milliseconds for each item cover seconds too, but float32 has no digits to spare for that.
        inverse = (1e3 if tolerance == EXACT else 1.0) / value
        remainder = math.remainder
        for duration in self._recent:
            count = value * duration
            if abs(remainder(count, 1.0)) <= tolerance * count and 0.5 < count < largest:
                return True
            count = inverse * duration
            if abs(remainder(count, 1.0)) <= tolerance * count and 0.5 < count < largest:
                return True
        return False

    def explain(self, value: float, error: float) -> bool:
        """Whether a rounded number is a duration or a rate, among so few candidates that chance is ruled out."""
        share = 2 * error / (1.5 * value)
        if share > 0.5 or value in self._borne_out:
            return share <= 0.5
        # Not means: that of a printed sum would match whatever the sum matches.
        if rated := _rate(value, error, [duration for _, suspects in self._suspected for duration in suspects]):
            self._borne_out.update(printed for printed, suspects in self._suspected if rated in suspects)
            return self._confirm([rated])
        tiers = self._sorted_tiers()
        for tier in (self._printed, *tiers):
            rivals = sum(len(_between(tier, value / 2 / unit, 2 * value / unit)) for unit in _UNITS)
            if rivals * share > CHANCE / 2:
                continue
            for unit in _UNITS:
                if found := _between(tier, (value - error) / unit, (value + error) / unit):
                    return self._confirm([tier[at] for at in found[:8]])
        for tier in (self._printed, *tiers):
            if len(tier) <= _MOST_SCANNED and (rated := _rate(value, error, tier) or _mean(value, error, tier)):
                return self._confirm([rated])
        near = [tier[at] for tier in tiers for at in _between(tier, value - error, value + error)[:_MOST_SUSPECTS]]
        if near:
            # JSON drops a last digit that is 0, so the number may be closer than it looks.
            near.sort(key=lambda duration: abs(duration - value) > error / 10)
            self._suspected.appendleft((value, list(dict.fromkeys(near))))
        return False

    def forget_suspects(self) -> None:
        self._suspected.clear()
        self._borne_out.clear()

    def _confirm(self, durations: list[float]) -> bool:
        self._printed = sorted({*self._printed[-_MOST_SCANNED // 2 :], *durations})
        self.confirmed += 1
        return True

    def _sorted_tiers(self) -> list[list[float]]:
        """Ever more durations: first those of short series between lines of one file, and last all."""
        if self._tiers is None:
            limits = (1, False), (32, False), (4, True), (math.inf, True)
            self._tiers = [self._tier(most, anywhere) for most, anywhere in limits]
        return self._tiers

    def _tier(self, most: float, anywhere: bool) -> list[float]:
        allowed = (series for (sites, _), series in self._series.items() if anywhere or sites in self._nearby)
        return sorted({duration for series in allowed if len(series) <= most for duration in series})

    def explain_series(self, values: Sequence[float], errors: Sequence[float]) -> bool:
        """Whether rounded numbers follow one series in order, as its durations or as one integer over them."""
        spread = max(values) - min(values)
        chance = 1.0
        for (before, value), error in zip(pairwise(values), errors[1:], strict=True):
            if value != before:
                chance *= min(1.0, 2 * error / (spread + 2 * error))
        size = min(1.0, 2 * errors[0] / (1.5 * values[0])) if values[0] else 1.0
        candidates = [(series, picks) for series in self._series.values() for picks in _picks(len(series), len(values))]
        if chance * size * len(candidates) * len(_UNITS) > CHANCE:
            return False
        rates = chance * len(candidates) * 2 <= CHANCE
        for series, picks in candidates:
            for unit in _UNITS:
                if abs(series[picks[0]] * unit - values[0]) <= errors[0] and all(
                    abs(series[at] * unit - value) <= error
                    for at, value, error in zip(picks, values, errors, strict=True)
                ):
                    return True
            if rates and any(_one_integer(series, picks, values, errors, over) for over in (True, False)):
                return True
        return False


def _between(ordered: list[float], low: float, high: float) -> range:
    return range(bisect_left(ordered, low), bisect_right(ordered, high))


def _rate(value: float, error: float, durations: Sequence[float]) -> float | None:
    """The duration of which `value` is an integer over it."""
    return _first_whole(((value * duration, duration) for duration in durations), error / value)


def _mean(value: float, error: float, durations: Sequence[float]) -> float | None:
    """The duration of which `value` is it over an integer, in seconds or milliseconds."""
    counts = ((unit * duration / value, duration) for unit in (1.0, 1e3) for duration in durations)
    return _first_whole(counts, error / value)


def _first_whole(counts: Iterable[tuple[float, float]], tolerance: float) -> float | None:
    """Tries one after the other, for as long as a match by chance stays unlikely."""
    chance = 0.0
    for count, duration in counts:
        if count > 0.5:
            chance += 2 * count * tolerance
            if chance > CHANCE / 4:
                break
            if abs(math.remainder(count, 1.0)) <= count * tolerance:
                return duration
    return None


def _picks(length: int, count: int) -> Iterator[range]:
    """The ways to take `count` entries at even distances, as a program that logs every n-th step does."""
    if count < length:
        # A file from the middle of the run.
        yield range(count)
    for stride in {length // count, -(-length // count), (length - 1) // max(1, count - 1)} - {0}:
        for offset in {0, 1, stride - 1}:
            if len(picks := range(offset, length, stride)) == count:
                yield picks


def _one_integer(
    series: list[float], picks: range, values: Sequence[float], errors: Sequence[float], over: bool
) -> bool:
    low, high = 1.0, math.inf
    for at, value, error in zip(picks, values, errors, strict=True):
        if value <= error:
            return False
        if over:
            low, high = max(low, (value - error) * series[at]), min(high, (value + error) * series[at])
        else:
            low, high = max(low, 1e3 * series[at] / (value + error)), min(high, 1e3 * series[at] / (value - error))
        if math.ceil(low) > high:
            return False
    return True
