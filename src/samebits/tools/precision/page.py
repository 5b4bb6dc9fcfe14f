"""An audit as one offline page, with a plot of error against the time that TF32 saves."""

import math
from typing import NamedTuple

from samebits.tools._pages.templates import filled
from samebits.tools.precision import advice, text
from samebits.tools.precision.measurements import Measurements, Row

_WIDTH, _HEIGHT = 760, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 724, 16, 310
_LEAST_ERROR, _LEAST_SECONDS = 1e-8, 1e-5
_MOST_LABELS = 6


class Axis(NamedTuple):
    """Logarithmic, over whole decades."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def over(cls, values: list[float], start: float, end: float) -> "Axis":
        low = math.floor(math.log10(min(values)))
        return cls(low, max(math.ceil(math.log10(max(values)) + 0.05), low + 1), start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1, 1 + (self.high - self.low) // 10)]


class Point(NamedTuple):
    row: Row
    x: float
    y_tf32: float
    y_ieee: float
    pin: bool
    labelled: bool


def _gain(row: Row) -> float:
    """With nothing timed, the number of calls stands in."""
    return row.calls if row.seconds_saved is None else max(row.seconds_saved, _LEAST_SECONDS)


def page_of(audit: Measurements) -> str:
    plot = None
    if rows := audit.rows:
        errors = [max(error, _LEAST_ERROR) for row in rows for error in (row.error_tf32, row.error_ieee)]
        x, y = Axis.over([*map(_gain, rows)], _LEFT, _RIGHT), Axis.over(errors, _BOTTOM, _TOP)
        points: list[Point] = []
        for row, with_tf32, without in zip(rows, errors[::2], errors[1::2], strict=True):
            point = Point(row, x.at(_gain(row)), y.at(with_tf32), y.at(without), bool(advice.reason_to_pin(row)), False)
            labels = [other for other in points if other.labelled]
            clear = all(abs(other.y_tf32 - point.y_tf32) > 14 or abs(other.x - point.x) > 360 for other in labels)
            points.append(point._replace(labelled=point.pin and clear and len(labels) < _MOST_LABELS))
        plot = {"x": x, "y": y, "points": points[::-1], "width": _WIDTH, "height": _HEIGHT}
    return filled(__package__, audit=audit, text=text, advice=advice, plot=plot)
