"""Puts a comparison and a suspect into words."""

from dataclasses import replace

from samebits.catalog.lookup import entry_for
from samebits.compare import environments
from samebits.compare.explain import suspects_of
from samebits.compare.result import Cause, DiffResult, Parting, Source
from samebits.compare.streams import Difference
from samebits.compare.suspect import ADVICE, Suspect
from samebits.compare.text import counted
from samebits.compare.traces import Comparison
from samebits.trace.model import Site

_OUTLINE = {
    "loss": "the loss differs",
    "start": "the first weights differ",
    "gradients": "the gradients differ",
    "weights": "the weights differ",
}


def conclude(found: Comparison, suspect: Suspect | None = None) -> DiffResult:
    """Without a suspect, the likeliest is taken."""
    difference = found.difference
    at = () if difference is None else (difference.step, difference.a.rank)
    result = DiffResult(
        verdict=found.verdict,
        summary=found.doubt or _extent(found),
        compared=found.compared,
        environment=environments.differing(environments.of_trace(found.a, *at), environments.of_trace(found.b, *at)),
        notes=tuple(found.notes),
    )
    if difference is None:
        return result
    form = difference.form
    parting = Parting(
        summary=_what(difference) + (f", on rank {difference.a.rank}" if found.compared.ranks > 1 else ""),
        step=difference.step,
        rank=difference.a.rank,
        op=form.name,
        phase=form.phase,
        module=form.module,
        source=_source(form.site),
    )
    suspect = suspect or next(iter(suspects_of(found)), None)
    notes = result.notes
    if not difference.with_ops and difference.step is not None:
        notes += (f"To see the op, record with `--steps {difference.step}:{difference.step + 1}`.",)
    cause = suspect and _cause(suspect, difference)
    return replace(result, summary=parting.summary, first_difference=parting, cause=cause, notes=notes)


def _extent(found: Comparison) -> str:
    compared = found.compared
    parts = [(compared.steps, "step"), (compared.ops, "op"), (compared.ranks * (compared.ranks > 1), "rank")]
    extent = ", ".join(counted(*part) for part in parts if part[0])
    return f"{counted(compared.values, 'value')} match in {counted(compared.runs, 'run')}{extent and f' ({extent})'}"


def _source(site: Site | None) -> Source | None:
    return site and Source(site.file, site.line, site.text, site.via, site.first, site.context)


def _cause(suspect: Suspect, difference: Difference) -> Cause:
    form = suspect.replay[0] if suspect.replay else difference.form
    sparse = any("indices" in value.label for value in form.inputs)
    return Cause(
        kind="kernel" if suspect.kind == "hidden_kernel" else suspect.kind,
        file=suspect.site and suspect.site.file,
        line=suspect.site and suspect.site.line,
        op=form.name,
        step=difference.step,
        rank=difference.a.rank,
        summary=suspect.summary,
        advice=ADVICE[suspect.kind],
        source=_source(suspect.site),
        catalog=entry_for(form.name, sparse) if suspect.kind == "kernel" else None,
    )


def _what(difference: Difference) -> str:
    form, changes = difference.form, difference.changes
    if changes is None:
        steps = difference.a.steps, difference.b.steps
        uneven = steps[0] != steps[1] and difference.a.end == difference.b.end == "finished"
        return f"the runs take different paths{f' ({steps[0]} steps against {steps[1]})' if uneven else ''}"
    detail = changes.retyped or ("the same rows in another order" if changes.reordered else "")
    detail = detail and f" ({detail})"
    op = form.name + (f" in {form.module}" if form.module else "") + {"backward": ", backward"}.get(form.phase, "")
    if difference.step is None:
        return f"the results of {op} differ, in another thread or process"
    if form.kind == "batch":
        count = difference.batches
        before = "" if not count else " (batch 0 matches)" if count == 1 else f" (batches 0-{count - 1} match)"
        return f"the data differs, batch {count}{before}{detail}"
    if form.kind in _OUTLINE:
        labels = [value.label for value in changes.outputs if form.kind != "loss"]
        more = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        return _OUTLINE[form.kind] + (f", in {labels[0]}{more}" if labels else "") + detail
    if form.name == "aten.lift_fresh.default":
        return f"the data differs as it enters torch{detail}"
    if any(value.type == "generator" for value in changes.inputs):
        return f"the random state differs at {op}"
    if form.kind in ("result", "received"):
        return f"the result of {op} differs{detail}"
    if changes.inputs or changes.loose_inputs:
        return f"an input of {op} differs{detail}"
    return f"equal inputs give different outputs in {op}{detail}"
