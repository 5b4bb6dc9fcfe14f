"""The page for the result of a check or a diff, with a picture of how a difference spreads over steps and modules."""

from typing import NamedTuple

from samebits.formats.trace.model import Form
from samebits.tools._pages.templates import filled
from samebits.tools.diff import environments
from samebits.tools.diff import result as text
from samebits.tools.diff.alignment import Gap
from samebits.tools.diff.changes import changes_of
from samebits.tools.diff.result import DiffResult
from samebits.tools.diff.size.plots import plots_of
from samebits.tools.diff.traces import Comparison

_STEPS_BEFORE, _STEPS = 10, 28
_MOST_ROWS = 32
_OUTLINE = {"start": "first weights", "result": "results", "received": "collectives", "collective": "collectives"}
# Phase and module path, or a kind of event and "".
Row = tuple[str, str]


class Cell(NamedTuple):
    equal: int = 0
    different: int = 0
    unmatched: int = 0

    @property
    def state(self) -> str:
        if self.different:
            return "partly" if self.equal else "differs"
        return "unmatched" if self.unmatched else "equal"


class Spread(NamedTuple):
    steps: list[int]
    rows: dict[Row, dict[int, Cell]]
    first: tuple[Row, int] | None


def _spread_of(found: Comparison) -> Spread | None:
    difference = found.difference
    pair = next((pair for pair in found.pairs if difference is None or pair.a is difference.a), None)
    if pair is None:
        return None
    start = max(((difference and difference.step) or 0) - _STEPS_BEFORE, 0)
    counts: dict[tuple[Row, int], list[int]] = {}
    for item in pair.aligned():
        if isinstance(item, Gap):
            marked = [(event, 2) for event in item.a + item.b]
        else:
            a, b = item
            changed = a.digests != b.digests or a.form.signature != b.form.signature
            marked = [(a, int(changed and changes_of(a, b).definite))]
        if marked[0][0].step + pair.skipped[0] >= start + _STEPS:
            break
        for event, state in marked:
            if event.step + pair.skipped[0] >= start:
                counts.setdefault((_row(event.form), event.step + pair.skipped[0]), [0, 0, 0])[state] += 1
    if not counts:
        return None

    depth = max(row[1].count(".") for row, _ in counts) + 1
    while depth > 0 and len({_shortened(row, depth) for row, _ in counts}) > _MOST_ROWS:
        depth -= 1
    rows: dict[Row, dict[int, Cell]] = {}
    for (row, step), cell in counts.items():
        cells = rows.setdefault(_shortened(row, depth), {})
        cells[step] = Cell(*(x + y for x, y in zip(cells.get(step, Cell()), cell, strict=True)))
    first = None
    if difference is not None and difference.step is not None:
        first = _shortened(_row(difference.form), depth), difference.step
    return Spread(sorted({step for _, step in counts}), rows, first)


def _row(form: Form) -> Row:
    return (form.phase, form.module) if form.kind == "op" else (_OUTLINE.get(form.kind, form.kind), "")


def _shortened(row: Row, depth: int) -> Row:
    return row[0], ".".join(row[1].split(".")[:depth])


def page_of(result: DiffResult, comparison: Comparison | None) -> str:
    settings = list(result.environment)
    if comparison is not None:
        first = result.first_difference
        at = () if first is None else (first.step, first.rank)
        both = environments.side_by_side(*(environments.of_trace(each, *at) for each in (comparison.a, comparison.b)))
        settings += [each for each in both if each.a == each.b and not each.name.startswith("package ")]
    changed, same = [each for each in settings if each.a != each.b], [each for each in settings if each.a == each.b]
    spread = comparison and _spread_of(comparison)
    plots = comparison and result.size and plots_of(comparison, result.size)
    return filled(__package__, result=result, text=text, spread=spread, plots=plots, changed=changed, same=same)
