"""What experiments have shown about a suspect."""

import json
from dataclasses import dataclass, field, replace

from samebits.tools.check.trial import Trial
from samebits.tools.diff.conclusion import cause_of
from samebits.tools.diff.result import Cause
from samebits.tools.diff.suspect import Suspect, line_of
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


def replay(trial: Trial, suspect: Suspect, found: Comparison) -> Diagnosis:
    """Replay a suspect op inside a run of the script. It is confirmed if equal inputs give different outputs."""
    assert suspect.replay is not None
    form, step, number = suspect.replay
    runner, plan = trial.runner, trial.plan
    folder, answer = runner.folder / f"reproducer{runner.count}", runner.folder / f"probe{runner.count}.json"
    file, line = line_of(form.site) or (None, None)
    target = {"name": form.name, "step": step, "file": file, "line": line, "number": number}
    target |= {"rank": found.known_difference.a.rank, "folder": str(folder), "answer": str(answer)}
    trial.plan = plan._replace(capture=target, stop_after=step + 1)
    try:
        trial.run(f"replaying {form.name} on its saved inputs", 0)
    finally:
        trial.plan = plan
    probed = json.loads(answer.read_text()) if answer.exists() else {}
    if not probed:
        return Diagnosis(suspect, found)
    if probed.get("raised") or probed.get("distinct", 0) < 2:
        # An error's text may quote the op's arguments.
        outcome = "it raised an error" if probed.get("raised") else probed.get("summary")
        return Diagnosis(suspect, found, evidence=[f"Replayed in one process on its saved inputs: {outcome}."])
    evidence = [f"Confirmed: replayed on its saved inputs, it {probed['summary']}."]
    if probed["kernels"]:
        evidence.append(f"GPU kernels: {', '.join(name[:80] for name in probed['kernels'][:4])}")
    return Diagnosis(suspect, found, True, evidence, probed.get("reproducer"))
