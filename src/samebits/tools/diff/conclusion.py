"""Puts a comparison and a suspect into words."""

from dataclasses import replace

from samebits.catalog.lookup import entry_for
from samebits.formats.trace.model import ENTRY, SAVES, Site
from samebits.tools._text import counted
from samebits.tools.diff import environments, setups
from samebits.tools.diff.explain import suspects_of
from samebits.tools.diff.result import Cause, DiffResult, FirstDifference, Source
from samebits.tools.diff.streams import Difference
from samebits.tools.diff.suspect import Kind, Suspect
from samebits.tools.diff.traces import Comparison

UNEXPLAINED = "The traces don't show why."
_OUTLINE = {
    "loss": "the loss differs",
    "start": "the first weights differ",
    "gradients": "the gradients differ",
    "weights": "the weights differ",
}
_SAVED = {"numbers": "numbers", "text": "strings", "structure": "keys"}


def conclude(found: Comparison) -> DiffResult:
    """With the likeliest suspect as the cause."""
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
    first = FirstDifference(
        summary=_what(found, difference)
        + f", on rank {difference.a.rank}" * (found.compared.ranks > 1 and form.kind != "file"),
        step=difference.step,
        rank=difference.a.rank,
        op=None if form.kind == "file" else form.name,
        phase=form.phase,
        module=form.module,
        source=source_of(form.site),
    )
    notes = result.notes
    pair = next((pair for pair in found.pairs if pair.a is difference.a), None)
    if pair is not None and difference.step is not None and not pair.has_ops(difference.step - pair.skipped[0]):
        notes += (f"To see the op, record with `--steps {difference.step}:{difference.step + 1}`.",)
    causes = tuple(cause_of(suspect, found) for suspect in suspects_of(found)[:1])
    notes += () if causes else (UNEXPLAINED,)
    return replace(result, summary=first.summary, first_difference=first, causes=causes, notes=notes)


def _extent(found: Comparison) -> str:
    compared = found.compared
    parts = [(compared.steps, "step"), (compared.ops, "op"), (compared.ranks * (compared.ranks > 1), "rank")]
    extent = ", ".join(counted(*part) for part in parts if part[0])
    return f"{counted(compared.values, 'value')} match in {counted(compared.runs, 'run')}{extent and f' ({extent})'}"


def source_of(site: Site | None) -> Source | None:
    return site and Source(site.file, site.line, site.text, site.via, site.first, site.context)


def cause_of(suspect: Suspect, found: Comparison) -> Cause:
    difference = found.known_difference
    form = suspect.replay[0] if suspect.replay else difference.form
    sparse = any("indices" in value.label for value in form.inputs)
    # The catalog speaks of a GPU's kernels.
    listed = suspect.kind == Kind.KERNEL and True in setups.devices(found, difference)
    return Cause(
        kind=suspect.kind.name.lower(),
        file=suspect.site and suspect.site.file,
        line=suspect.site and suspect.site.line,
        op=None if form.kind == "file" else form.name,
        step=difference.step,
        rank=difference.a.rank,
        summary=suspect.summary,
        advice=suspect.advice or suspect.kind.value,
        source=source_of(suspect.site),
        catalog=entry_for(form.name, sparse) if listed else None,
    )


def _what(found: Comparison, difference: Difference) -> str:
    form, changes = difference.form, difference.changes
    if form.kind == "file":
        return f"only one run wrote {form.name}" if found.files.lone else f"the values in {form.name} differ"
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
        reduced = " after the all-reduce" * (form.kind == "gradients" and all(found.noted("buckets")))
        return _OUTLINE[form.kind] + reduced + (f", in {labels[0]}{more}" if labels else "") + detail
    if form.name == ENTRY:
        return f"the data differs as it enters torch{detail}"
    if any(value.type == "generator" for value in changes.inputs):
        return f"the random state differs at {op}"
    if form.name in SAVES:
        parts = dict.fromkeys(_SAVED.get(value.type, "arrays") for value in changes.outputs)
        return f"what {form.name} saved differs, in its {' and '.join(parts)}{detail}"
    if form.kind in ("result", "received"):
        return f"the result of {op} differs{detail}"
    if changes.inputs or changes.loose_inputs or changes.times:
        return f"an input of {op} differs{detail}"
    return f"equal inputs give different outputs in {op}{detail}"
