"""What the doctor found. docs/reference/json.md describes its JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from samebits.tools._text import printable


@dataclass(frozen=True)
class DoctorFinding:
    # An error keeps runs from repeating. A failure is an experiment that could not run.
    level: Literal["error", "failure", "warning", "note"]
    name: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Experiment:
    name: str
    summary: str
    values: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class DoctorResult:
    """The answer of `samebits.doctor`. Print it for a summary."""

    verdict: Literal["healthy", "unhealthy", "inconclusive"]
    fingerprint: dict[str, Any]
    findings: tuple[DoctorFinding, ...]
    device: str
    """Where the experiments ran."""
    experiments: tuple[Experiment, ...]

    def __bool__(self) -> bool:
        raise TypeError('a DoctorResult is neither true nor false; test `.verdict == "healthy"`')

    def __str__(self) -> str:
        facts = {name: value for name, value in self.fingerprint.items() if not isinstance(value, dict | None)}
        facts |= self.fingerprint["environment"]
        lines = ["Machine", *_aligned(facts), "", f"Experiments on {self.device}"]
        lines += [*_aligned({each.name: each.summary for each in self.experiments}), ""]
        for each in self.findings:
            lines += [f"{each.level}: {each.problem}", f"  Fix: {each.fix}"]
        names = ", ".join(each.name for each in self.findings if each.level in ("error", "failure"))
        return printable(
            "\n".join([*lines, f"{self.verdict.upper()}: {names or 'nothing here keeps the mode from working'}"])
        )

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


def _aligned(facts: dict[str, Any]) -> list[str]:
    width = max(map(len, facts), default=0)
    return [f"  {name:{width}}  {value}" for name, value in facts.items()]
