"""What `diff` and `check` found, and how it reads in a terminal. docs/reference/json.md describes its JSON."""

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from samebits.formats.trace.redacting import relative
from samebits.tools._text import printable
from samebits.tools.diff.suspect import BY_CHANCE

Verdict = Literal["identical", "different", "inconclusive"]
EXIT_STATUS = {"identical": 0, "different": 1, "inconclusive": 2}
_MOST_SETTINGS = 12


@dataclass(frozen=True)
class Source:
    """A line of the user's code, and the lines around it from number `first`."""

    file: str
    line: int
    text: str
    via: str | None
    first: int
    context: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Why the runs differ. `file` and `line` name the line to edit."""

    kind: str
    file: str | None
    line: int | None
    op: str | None
    step: int | None
    rank: int
    confirmed: bool = False
    summary: str
    advice: str
    evidence: tuple[str, ...] = ()
    source: Source | None = None
    catalog: dict[str, Any] | None = None
    reproducer: str | None = None


@dataclass(frozen=True, kw_only=True)
class FirstDifference:
    """The first difference in execution order, which may lie well after its cause."""

    summary: str
    step: int | None
    rank: int
    op: str | None
    phase: str
    module: str
    source: Source | None


@dataclass(frozen=True, kw_only=True)
class Size:
    """Whether the runs part by rounding or by a real change, and at which op."""

    kind: Literal["rounding", "real", "unknown"]
    relative_error: float | None = None
    step: int | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    summary: str


@dataclass(frozen=True, kw_only=True)
class Compared:
    """How much was found equal, over all ranks."""

    runs: int = 2
    ranks: int = 0
    steps: int = 0
    ops: int = 0
    values: int = 0


@dataclass(frozen=True)
class Setting:
    name: str
    a: Any
    b: Any


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """The answer of `samebits.diff`. Print it for a summary."""

    verdict: Verdict
    summary: str
    cause: Cause | None = field(init=False)
    """The first of `causes`."""
    causes: tuple[Cause, ...] = ()
    """The independent causes, in the order in which they take effect."""
    first_difference: FirstDifference | None = None
    size: Size | None = None
    """For traces that differ: how much."""
    compared: Compared = field(default_factory=Compared)
    environment: tuple[Setting, ...] = ()
    """The versions, hardware and settings that differ."""
    notes: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()
    not_varied: tuple[str, ...] = ()
    rerun: dict[str, str] | None = None
    """From `check`: the `command` that was tried as a remedy, and its `verdict`."""
    error: str | None = None
    """From `check`: how a run failed. What it printed goes to the terminal alone."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", next(iter(self.causes), None))

    def __bool__(self) -> bool:
        raise TypeError('a DiffResult is neither true nor false; test `.verdict == "identical"`')

    def __str__(self) -> str:
        return _as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


def located(source: Source) -> str:
    return f"{relative(source.file)}:{source.line}"


def headline(result: DiffResult) -> str:
    step = result.first_difference and result.first_difference.step
    return f"{result.verdict.upper()}{'' if step is None else f' from step {step}'}: {result.summary}"


def cause_line(cause: Cause) -> str:
    where = f"{located(cause.source)} " if cause.source else "the script "
    return f"{'' if cause.confirmed else 'Likely: '}{where}{cause.summary}"


def cause_text(cause: Cause) -> str:
    return printable("\n  ".join([cause_line(cause), *_quoted(cause.source), *cause_details(cause)]))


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


def _as_text(result: DiffResult) -> str:
    cause, first = result.cause, result.first_difference
    seen = []
    if first is not None and first.source is not None and (cause is None or cause.source != first.source):
        seen = [f"First seen at {located(first.source)}", *_quoted(first.source)]
    lines = [] if cause else seen
    for number, each in enumerate(result.causes, 1):
        lines.append(f"{number}. " * (len(result.causes) > 1) + cause_line(each))
        lines += [*_quoted(each.source), *(seen if each is cause else ()), *cause_details(each)]
    # Such a cause already says why there is no size.
    by_chance = any(each.confirmed and each.kind in BY_CHANCE for each in result.causes)
    lines += [result.size.summary] if result.size and not (by_chance and result.size.kind == "unknown") else []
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
