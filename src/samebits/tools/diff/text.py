"""A result as lines for a terminal."""

import re
import shlex
from collections.abc import Iterable

from samebits.formats.trace.redacting import relative
from samebits.tools.diff.result import Cause, DiffResult, Source

_MOST_SETTINGS = 12
_MOST_LISTED = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    names = list(items)
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def printable(text: str) -> str:
    """Users' names and code must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def located(source: Source) -> str:
    return f"{relative(source.file)}:{source.line}"


def headline(result: DiffResult) -> str:
    step = result.first_difference and result.first_difference.step
    return f"{result.verdict.upper()}{'' if step is None else f' from step {step}'}: {result.summary}"


def cause_line(cause: Cause) -> str:
    where = f"{located(cause.source)} " if cause.source else "the script "
    return f"{'' if cause.confirmed else 'Likely: '}{where}{cause.summary}"


def cause_details(cause: Cause) -> list[str]:
    lines = list(cause.evidence)
    if cause.catalog is not None:
        lines.append(f"Catalog, {cause.catalog['name']}: {cause.catalog['why']} {cause.catalog['remedy']}")
    if cause.reproducer is not None:
        lines.append(f"Reproducer: python {shlex.quote(cause.reproducer)}")
    return [*lines, f"Fix: {cause.advice}"]


def details(result: DiffResult) -> list[str]:
    """What follows the causes, less the environments."""
    lines: list[str] = []
    if result.rerun is not None:
        lines.append(f"Rerun under `{result.rerun['command']}`: {result.rerun['summary']}.")
    lines += result.notes
    if result.verdict == "identical" and result.varied:
        lines.append(f"Varied: {', '.join(result.varied)}.")
    if result.verdict == "identical" and result.not_varied:
        lines.append(f"Not varied: {', '.join(result.not_varied)}.")
    return lines


def as_text(result: DiffResult) -> str:
    cause, first = result.cause, result.first_difference
    seen = []
    if first is not None and first.source is not None and (cause is None or cause.source != first.source):
        seen = [f"First seen at {located(first.source)}", *_quoted(first.source)]
    lines = [] if cause else seen
    for number, each in enumerate(result.causes, 1):
        lines.append(f"{number}. " * (len(result.causes) > 1) + cause_line(each))
        lines += [*_quoted(each.source), *(seen if each is cause else ()), *cause_details(each)]
    lines += details(result)
    if result.environment:
        lines.append("The environments differ:")
        lines += [f"    {each.name}: {each.a} | {each.b}" for each in result.environment[:_MOST_SETTINGS]]
        if len(result.environment) > _MOST_SETTINGS:
            lines.append(f"    and {len(result.environment) - _MOST_SETTINGS} more, which --json lists")
    return printable("\n  ".join([headline(result), *lines]))


def _quoted(source: Source | None) -> list[str]:
    if source is None or not source.text:
        return []
    return [f"    {source.text}", *([f"    (through {source.via})"] if source.via else [])]
