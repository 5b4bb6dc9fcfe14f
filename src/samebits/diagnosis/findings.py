"""What experiments have shown about a suspect."""

from dataclasses import dataclass, field, replace

from samebits.compare.conclusion import cause_of
from samebits.compare.result import Cause
from samebits.compare.suspect import Suspect
from samebits.compare.traces import Comparison


@dataclass(eq=False)
class Finding:
    suspect: Suspect
    # Two runs that it made differ.
    comparison: Comparison
    confirmed: bool = False
    evidence: list[str] = field(default_factory=list)
    reproducer: str | None = None

    def cause(self) -> Cause:
        found = cause_of(self.suspect, self.comparison)
        return replace(found, confirmed=self.confirmed, evidence=tuple(self.evidence), reproducer=self.reproducer)
