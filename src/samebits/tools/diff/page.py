"""The page for the result of a check or a diff."""

from samebits.tools._pages.templates import filled
from samebits.tools.diff import environments
from samebits.tools.diff.result import DiffResult, cause_details, cause_line, details, headline, located
from samebits.tools.diff.spread import Cell, spread_of
from samebits.tools.diff.traces import Comparison


def page_of(result: DiffResult, comparison: Comparison | None) -> str:
    settings = list(result.environment)
    if comparison is not None:
        first = result.first_difference
        at = () if first is None else (first.step, first.rank)
        both = environments.side_by_side(*(environments.of_trace(each, *at) for each in (comparison.a, comparison.b)))
        settings += [each for each in both if each.a == each.b and not each.name.startswith("package ")]
    return filled(
        __package__,
        result=result,
        headline=headline,
        cause_line=cause_line,
        cause_details=cause_details,
        details=details,
        located=located,
        spread=comparison and spread_of(comparison),
        state_of=_state_of,
        changed=[each for each in settings if each.a != each.b],
        same=[each for each in settings if each.a == each.b],
    )


def _state_of(cell: Cell) -> str:
    if cell.different:
        return "partly" if cell.equal else "differs"
    return "unmatched" if cell.unmatched else "equal"
