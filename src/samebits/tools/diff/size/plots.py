"""The page's plots: the error over steps and over modules, and both loss curves. Positions are in percent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from samebits.tools.diff.result import Size
from samebits.tools.diff.size import curves
from samebits.tools.diff.traces import Comparison

_MOST_POINTS = 400
_MOST_MODULES = 48
_Values = list[tuple[int, float]]


class Line(NamedTuple):
    name: str
    # Each has its position, and a text for the pointer.
    points: list[tuple[float, float, str]]


class Plot(NamedTuple):
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # Where the step that the verdict names lies.
    mark: float | None


class Bar(NamedTuple):
    phase: str
    module: str
    error: float
    width: float
    named: bool


class Plots(NamedTuple):
    errors: Plot | None
    losses: Plot | None
    bars: list[Bar]
    step: int


def plots_of(found: Comparison, size: Size) -> Plots | None:
    difference = found.difference
    pair = next((pair for pair in found.pairs if difference is not None and pair.a is difference.a), None)
    if pair is None or difference is None or difference.step is None:
        return None
    errors: dict[str, _Values] = {"loss": [], "gradients": [], "weights": []}
    losses: dict[str, _Values] = {"first run": [], "second run": []}
    for point in curves.points(pair):
        for kind in errors.keys() & point.errors.keys():
            errors[kind].append((point.step, point.errors[kind]))
        for values, loss in zip(losses.values(), point.losses, strict=True):
            values += [] if loss is None else [(point.step, loss)]
    step = difference.step if size.step is None else size.step
    bars = _bars(curves.by_module(pair, step - pair.skipped[0]), size.module if size.kind == "real" else None)
    return Plots(_plot(errors, step, logarithmic=True), _plot(losses, step, logarithmic=False), bars, step)


def _thinned(values: _Values) -> _Values:
    """The largest of each stretch, so that no spike is lost."""
    width = -(-len(values) // _MOST_POINTS) or 1
    return [max(values[at : at + width], key=lambda each: each[1]) for at in range(0, len(values), width)]


def _decades(values: Sequence[float]) -> tuple[int, int]:
    """The lowest stands for zero."""
    powers = [math.log10(value) for value in values if value > 0] or [-8]
    return math.floor(min(powers)) - 1, math.floor(max(powers)) + 1


def _plot(series: dict[str, _Values], marked: int, logarithmic: bool) -> Plot | None:
    series = {name: _thinned([each for each in values if math.isfinite(each[1])]) for name, values in series.items()}
    if not (every := [each for values in series.values() for each in values]):
        return None
    steps, heights = zip(*every, strict=True)
    first, last = min(steps), max(steps)
    low, high = _decades(heights) if logarithmic else (min(heights), max(heights))

    def across(step: int) -> float:
        return round(2 + 96 * (step - first) / (last - first), 2) if last > first else 50

    def down(height: float) -> float:
        return round(96 - 92 * (height - low) / (high - low), 2) if high > low else 50

    def placed(value: float) -> float:
        return down((math.log10(value) if value > 0 else low) if logarithmic else value)

    if logarithmic:
        powers = range(int(high), int(low), -(1 + int(high - low) // 7))
        y_ticks = [(down(power), f"1e{power}") for power in powers] + [(down(low), "0")]
    else:
        y_ticks = [(down(value), f"{value:.4g}") for value in {low + (high - low) * at / 4 for at in range(5)}]
    lines = [
        Line(name, [(across(step), placed(value), f"{name}, step {step}: {value:.7g}") for step, value in values])
        for name, values in series.items()
        if values
    ]
    x_ticks = [(across(step), str(step)) for step in range(first, last + 1, 1 + (last - first) // 7)]
    return Plot(lines, x_ticks, sorted(y_ticks), across(marked) if first <= marked <= last else None)


def _bars(errors: list[tuple[str, str, float]], named: str | None) -> list[Bar]:
    """A deep model is shown by its outer modules, each with the error of the last one inside it."""
    inner = named and named.partition(".")[2]
    rows: dict[tuple[str, str], float] = {}
    for depth in range(max((module.count(".") for _, module, _ in errors), default=0) + 1, 0, -1):
        rows = {}
        for phase, module, error in errors:
            rows[phase, module if module == inner else ".".join(module.split(".")[:depth])] = min(error, 2)
        if len(rows) <= _MOST_MODULES:
            break
    low, high = _decades(list(rows.values()))
    return [
        Bar(*key, error, 100 * (math.log10(error) - low) / (high - low) if error else 0, key[1] == inner)
        for key, error in rows.items()
    ]
