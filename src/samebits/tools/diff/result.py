"""What `diff` and `check` found. docs/reference/json.md describes its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["identical", "different", "inconclusive"]
EXIT_STATUS = {"identical": 0, "different": 1, "inconclusive": 2}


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
    """Why the runs part. `file` and `line` name the line to edit."""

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
class Parting:
    """The first difference in execution order, which may lie well after its cause."""

    summary: str
    step: int | None
    rank: int
    op: str | None
    phase: str
    module: str
    source: Source | None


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
    first_difference: Parting | None = None
    compared: Compared = field(default_factory=Compared)
    environment: tuple[Setting, ...] = ()
    """The versions, hardware and settings that differ."""
    notes: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()
    not_varied: tuple[str, ...] = ()
    rerun: dict[str, str] | None = None
    """From `check`: the `command` that was tried as a cure, and its `verdict`."""
    error: str | None = None
    """From `check`: how a run failed. What it printed goes to the terminal alone."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", next(iter(self.causes), None))

    def __bool__(self) -> bool:
        raise TypeError('a DiffResult is neither true nor false; test `.verdict == "identical"`')

    def __str__(self) -> str:
        from samebits.tools.diff.text import as_text

        return as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)
