"""What experiments have shown about a suspect."""

from dataclasses import dataclass, field, replace

from samebits.tools.diff.conclusion import cause_of
from samebits.tools.diff.result import Cause
from samebits.tools.diff.suspect import Suspect
from samebits.tools.diff.traces import Comparison


@dataclass(eq=False)
class Diagnosis:
    suspect: Suspect
    # Two runs that it made differ.
    comparison: Comparison
    confirmed: bool = False
    evidence: list[str] = field(default_factory=list)
    reproducer: str | None = None

    def cause(self) -> Cause:
        found = cause_of(self.suspect, self.comparison)
        return replace(found, confirmed=self.confirmed, evidence=tuple(self.evidence), reproducer=self.reproducer)
