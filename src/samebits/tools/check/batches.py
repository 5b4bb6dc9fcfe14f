"""`--vary batch`: a run in which the script's models are also tried on other batches, and what it found in words."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from samebits.tools._text import counted, listed
from samebits.tools.check.runs import Run
from samebits.tools.check.trial import Trial
from samebits.tools.diff.conclusion import source_of
from samebits.tools.diff.result import Cause, DiffResult, FirstDifference
from samebits.tools.diff.suspect import Kind
from samebits.tools.record.batch.findings import SUFFIX, Finding, Findings

REMEDY = "samebits run --across batches"

_KINDS = {"mixing": Kind.BATCH_MIXING, "draws": Kind.BATCH_DRAWS}
_SUMMARIES = {
    "rounding": "rounds a row otherwise in another batch",
    "mixing": "makes a row depend on the other rows or on their number, beyond rounding",
    "draws": "draws random numbers that a row gets by its place in the batch",
    "unknown": "is the first op seen to give a row another value",
}
_BATCH_NORM = "Call `model.eval()`, or use layer or group norm. In training, batch norm mixes rows by definition."
_UNDER_LEVEL = (
    'The level "batches" was in force. If `warn_only` let this op run, or it is an extension\'s or your own kernel, '
    "replace it. Otherwise this is a fault in samebits: please report it."
)
_UNKNOWN = 'If the change is rounding, `across="batches"` removes it. If it stays, the model mixes rows.'


def cause_of(found: Finding) -> Cause:
    kind = _KINDS.get(found.reason, Kind.BATCH)
    advice = _BATCH_NORM if found.is_batch_norm else _UNKNOWN if found.reason == "unknown" else kind.value
    evidence = [found.change]
    if found.confirmed and found.reason != "draws":
        evidence.append("Confirmed: the batch itself repeats, and in the other the row reaches this op unchanged.")
    what = f"ran {_named(found)}, which {_SUMMARIES[found.reason]}"
    return Cause(
        kind=kind.name.lower(),
        file=found.site and found.site.file,
        line=found.site and found.site.line,
        op=found.op,
        step=found.step,
        rank=found.rank,
        confirmed=found.confirmed,
        summary=what if found.op else f"ran {found.module}, where a row changes in code that can't be watched op by op",
        advice=_UNDER_LEVEL if found.under_level and kind == Kind.BATCH else advice,
        evidence=tuple(evidence),
        source=source_of(found.site),
    )


def _named(found: Finding) -> str:
    return " in ".join(filter(None, [found.op, found.module]))


class Outcome(NamedTuple):
    """Over all the processes of a run."""

    run: Run
    findings: list[Finding]
    calls: int
    ops: int
    skipped: dict[str, str]
    doubts: list[Finding]

    @property
    def doubt(self) -> str | None:
        """Why, with no finding, the rows still can't be said to match."""
        if self.run.failure:
            return f"the run with other batches {self.run.failure}"
        if self.doubts and self.doubts[0].reason == "unknown":
            return f"{self.doubts[0].module} gave other results in another batch, for no reason that could be shown"
        if self.doubts:
            return f"{_named(self.doubts[0])} mixes dimension 0 and not dimension 1, and either may be the batch"
        return None if self.calls or self.ops else "no model or op could be run on another batch"

    def notes(self) -> list[str]:
        if self.findings:
            return []
        notes = [f"{path} {why}, so its ops were tried one by one." for path, why in self.skipped.items()]
        if self.doubt is None:
            tried = [counted(self.calls, "model call")] * bool(self.calls) + [counted(self.ops, "op")] * bool(self.ops)
            notes.append(f"Rows kept their bits in other batches, with the same padding: {listed(tried)} tried.")
        return notes


def vary(trial: Trial, purpose: str = "with other batches", **changed: Any) -> Outcome:
    run = trial.run(purpose, 0, vary="batch", **changed)
    files = sorted(run.log.parent.glob(f"*{SUFFIX}"))
    every = [msgspec.json.decode(file.read_bytes(), type=Findings) for file in files]
    found = [x for each in every for x in each.in_modules] or [x for each in every for x in each.in_ops]
    first: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda each: (each.step or 0, each.rank)):
        first.setdefault(finding.reason, finding)
    skipped = {path: why for each in every for path, why in each.skipped.items()}
    calls, ops = sum(each.calls for each in every), sum(each.ops for each in every)
    return Outcome(run, list(first.values()), calls, ops, skipped, [x for each in every for x in each.doubts])


def joined(result: DiffResult, outcome: Outcome) -> DiffResult:
    """A check's result, with what the other batches showed."""
    result = replace(result, notes=(*result.notes, *outcome.notes()))
    result = replace(result, compared=replace(result.compared, runs=result.compared.runs + 1))
    if not outcome.findings and (doubt := outcome.doubt) is not None:
        if result.verdict != "identical":
            return replace(result, notes=(*result.notes, f"Other batches showed nothing, since {doubt}."))
        error = doubt if outcome.run.failure else None
        return replace(result, verdict="inconclusive", summary=f"the runs match, but {doubt}", error=error)
    not_varied = tuple(what for what in result.not_varied if what != "batch" and not outcome.findings)
    result = replace(result, varied=(*result.varied, "batch"), not_varied=not_varied)
    if not outcome.findings:
        return result
    result = replace(result, causes=(*result.causes, *map(cause_of, outcome.findings)))
    if result.verdict == "different":
        return result
    found = outcome.findings[0]
    summary = f"a row's result depends on its batch, at {_named(found)}"
    first = FirstDifference(
        summary=summary,
        step=found.step,
        rank=found.rank,
        op=found.op,
        phase="forward",
        module=found.module,
        source=source_of(found.site),
    )
    notes = [f"With the same batches it can't be told: {result.summary}."] * (result.verdict == "inconclusive")
    return replace(result, verdict="different", summary=summary, first_difference=first, notes=(*result.notes, *notes))


def with_rerun(result: DiffResult, trial: Trial) -> DiffResult:
    """Try the level. The control is the run that found the rounding."""
    outcome = vary(trial, f"with other batches, under `{REMEDY}`", launcher={"across": "batches"})
    verdict, summary = "identical", "identical"
    if outcome.findings:
        verdict, summary = "different", f"still different: the script {cause_of(outcome.findings[0]).summary}"
    elif outcome.doubt is not None:
        verdict, summary = "inconclusive", f"inconclusive, since {outcome.doubt}"
    if len(result.causes) > sum(cause.kind.startswith("batch") for cause in result.causes):
        # That run says nothing about the other causes.
        return replace(result, notes=(*result.notes, f"Other batches under `{REMEDY}`: {summary}."))
    return replace(result, rerun={"command": REMEDY, "verdict": verdict, "summary": summary})
