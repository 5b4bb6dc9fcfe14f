"""A result as lines for a terminal."""

import os
import re
import shlex

from samebits.compare.result import DiffResult, Source

_MOST_SETTINGS = 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Users' names and code must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def short_path(file: str) -> str:
    """Relative to the working directory, if it lies inside."""
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return file


def located(source: Source) -> str:
    return f"{short_path(source.file)}:{source.line}"


def headline(result: DiffResult) -> str:
    step = result.first_difference and result.first_difference.step
    return f"{result.verdict.upper()}{'' if step is None else f' from step {step}'}: {result.summary}"


def cause_line(result: DiffResult) -> str | None:
    if (cause := result.cause) is None:
        return None
    where = f"{located(cause.source)} " if cause.source else ""
    return f"{'' if cause.confirmed else 'Likely: '}{where}{cause.summary}"


def details(result: DiffResult) -> list[str]:
    """What follows the cause, less the environments and the script's error."""
    lines: list[str] = []
    if (cause := result.cause) is not None:
        lines += cause.evidence
        if cause.catalog is not None:
            lines.append(f"Catalog, {cause.catalog['name']}: {cause.catalog['why']} {cause.catalog['remedy']}")
        if cause.reproducer is not None:
            lines.append(f"Reproducer: python {shlex.quote(cause.reproducer)}")
        lines.append(f"Fix: {cause.advice}")
    if result.rerun is not None:
        lines.append(f"Rerun under `{result.rerun['command']}`: {result.rerun['summary']}.")
    lines += result.notes
    if result.verdict == "identical" and result.varied:
        lines.append(f"Varied: {', '.join(result.varied)}.")
    if result.verdict == "identical" and result.not_varied:
        lines.append(f"Not varied: {', '.join(result.not_varied)}.")
    return lines


def as_text(result: DiffResult) -> str:
    lines = []
    cause, first = result.cause, result.first_difference
    if cause is not None:
        lines.append(cause_line(result) or "")
        lines += _quoted(cause.source)
    if first is not None and first.source is not None and (cause is None or cause.source != first.source):
        lines += [f"First seen at {located(first.source)}", *_quoted(first.source)]
    lines += details(result)
    if result.environment:
        lines.append("The environments differ:")
        lines += [f"    {each.name}: {each.a} | {each.b}" for each in result.environment[:_MOST_SETTINGS]]
        if len(result.environment) > _MOST_SETTINGS:
            lines.append(f"    and {len(result.environment) - _MOST_SETTINGS} more, which --json lists")
    if result.error:
        lines += ["The script's output ends:", *(f"    {line}" for line in result.error.splitlines())]
    return printable("\n  ".join([headline(result), *lines]))


def _quoted(source: Source | None) -> list[str]:
    if source is None or not source.text:
        return []
    return [f"    {source.text}", *([f"    (through {source.via})"] if source.via else [])]
