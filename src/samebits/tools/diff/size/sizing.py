"""The size of the difference between two traces."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from samebits.formats.trace.model import SAVES
from samebits.formats.trace.redacting import relative
from samebits.tools._text import counted, listed
from samebits.tools.diff import files, tallies
from samebits.tools.diff.pairs import Pair
from samebits.tools.diff.result import DiffResult, Size
from samebits.tools.diff.size import curves, stepping
from samebits.tools.diff.size.graph import BFLOAT16, SINGLE, TF32
from samebits.tools.diff.size.judging import DATA, DRAWS, Finding
from samebits.tools.diff.suspect import BY_CHANCE, line_of
from samebits.tools.diff.traces import Comparison

# With no ops, the precision isn't known. These errors are more than bfloat16 makes in one step.
_FAR = {"start": 0.02, "loss": 0.05, "gradients": 0.5}
_PRECISIONS = {SINGLE: "float32", TF32: "float16 or TF32", BFLOAT16: "bfloat16"}
_AT_STEP_LEVEL = "step level can't tell a small change from rounding; record ops"


def with_size(result: DiffResult, *comparisons: Comparison) -> DiffResult:
    """Over several pairs of runs, the worst."""
    if result.verdict != "different":
        return result
    by_chance = any(cause.kind in BY_CHANCE for cause in result.causes)
    sizes = [_size(found, by_chance) for found in comparisons if found.difference is not None]
    worst = min(sizes, key=lambda size: ("real", "unknown", "rounding").index(size.kind), default=None)
    return replace(result, size=worst or unknown("these runs have no traces to measure"))


def unknown(why: str) -> Size:
    return Size(kind="unknown", summary=f"Rounding or a real change? Unknown: {why}.")


def _size(found: Comparison, by_chance: bool) -> Size:
    difference = found.known_difference
    if difference.step is None:
        what = "a file" if difference.form.kind == "file" else "another thread or process"
        return unknown(f"the values of {what} are not measured")
    if any(stream.version < 3 for pair in found.pairs for stream in (pair.a, pair.b)):
        return unknown("an older samebits recorded no sizes; record both runs again")
    findings, coarsest = [], 0.0
    for pair in found.pairs:
        # A process that starts the ranks has no steps of its own.
        step = max(min(difference.step - pair.skipped[0], *pair.steps), 0)
        if pair.has_ops(step):
            matcher = stepping.matched(pair, step)
            coarsest, own = max(coarsest, matcher.coarsest), list(matcher.findings.values())
        else:
            own = [_at_step_level(pair, step)]
        # They count steps as the second run does.
        shift = pair.skipped[0] - pair.skipped[1]
        findings += [each if each.form is None else each._replace(step=(each.step or 0) + shift) for each in own]
    findings.sort(key=lambda each: (each.why != DRAWS, math.inf if each.step is None else each.step))
    first = {each.kind: each for each in reversed(findings)}
    if (real := first.get("real")) is not None:
        if by_chance and real.why in (DATA, _AT_STEP_LEVEL):
            return _described(real._replace(kind="unknown", why="the runs got other values by chance"))
        return _described(real)
    if "unknown" in first:
        return _described(first["unknown"])
    rounding = first.get("rounding") or Finding("rounding", "", difference.step, difference.form, 0.0)
    if why := next(_other_differences(found), None):
        return _described(Finding("unknown", f"the tensors differ by rounding alone, but {why}", error=rounding.error))
    return _described(rounding._replace(why=_extent(found, coarsest)))


def _at_step_level(pair: Pair, step: int) -> Finding:
    """Only the first step that differs is judged, since nothing shows what later ones made of its error."""
    point = next(curves.points(pair, step), None)
    if point is None or point.step != step + pair.skipped[0]:
        return Finding("unknown", _AT_STEP_LEVEL)
    errors, at = point.errors, step + pair.skipped[1]
    # From equal weights and gradients, an update adds only its own rounding.
    limits = _FAR | {"weights": 0.02 if errors.get("gradients") == 0 and not errors.get("start") else math.inf}
    if limits["weights"] < math.inf and all("float32" in value.type for value in point.forms["gradients"].outputs):
        limits["weights"] = 32 * SINGLE
    for kind, error in errors.items():
        if error > limits[kind]:
            return Finding("real", _AT_STEP_LEVEL, at, point.forms[kind], error)
    kind = max(errors, key=errors.__getitem__, default="")
    return Finding("unknown", _AT_STEP_LEVEL, at, point.forms.get(kind), errors.get(kind))


def _other_differences(found: Comparison) -> Iterator[str]:
    if found.difference is not None and found.difference.form.kind == "batch":
        yield DATA
    if len(found.a.ordered) != len(found.b.ordered) or len(found.pairs) != len(found.a.ordered):
        yield "the traces hold different processes"
    for pair in found.pairs:
        if not {pair.a.end, pair.b.end} <= {"finished", "stopped"}:
            yield "a trace is cut short, or ends in an error"
        if pair.steps[0] != pair.steps[1] and not (found.ends_early and pair.b.end == "stopped"):
            yield f"the runs take {pair.steps[0]} and {pair.steps[1]} steps"
    tallied = tallies.compare(found.a, found.b, True)
    if tallied.difference is not None or tallied.doubt is not None:
        yield tallied.doubt or "results differ in another thread or process, where they are not measured"
    if found.written is not None and all(pair.a.end == pair.b.end for pair in found.pairs):
        # What a save was given has been judged.
        saves = {line_of(form.site) for stream in found.a.ordered for form in stream.forms if form.name in SAVES}
        ours, theirs = found.written
        saved = {path for path in ours if path in theirs and ours[path].site and line_of(ours[path].site) in saves}
        resumed = any(any(pair.skipped) for pair in found.pairs)
        if paths := [path for path in files.compare(ours, theirs, resumed=resumed).paths if path not in saved]:
            yield f"files differ too, and their values are not measured: {listed(paths)}"


def _extent(found: Comparison, precision: float) -> str:
    pair = max(found.pairs, key=lambda pair: min(pair.steps))
    steps = min(pair.steps)
    last = deque((p for p in curves.points(pair, max(steps - 1, 0)) if "weights" in p.errors), maxlen=1)
    text = f"No op adds more error than {_PRECISIONS.get(precision, 'its precision')} explains"
    if last and last[0].errors["weights"]:
        text += f", and after {counted(steps, 'step')} the weights are {last[0].errors['weights']:.1e} apart"
    return text + ("; later steps were not compared" if "stopped" in (pair.a.end, pair.b.end) else "")


def _described(finding: Finding) -> Size:
    form, site = finding.form, finding.form and finding.form.site
    error = finding.error if finding.error is not None and math.isfinite(finding.error) else None
    place = ""
    if form is not None:
        name = form.name if form.kind in ("op", "result", "collective", "received") else f"the {form.kind}"
        parts = [name, form.module and f"in {form.module}", "(backward)" * (form.phase == "backward")]
        parts += [f"at {relative(site.file)}:{site.line}" if site else ""]
        place = f"step {finding.step}, {' '.join(filter(None, parts))}"
    amount = "" if error is None else f"relative error {error:.1e}"
    if finding.kind == "real":
        why = "more than rounding makes in one step" if finding.why == _AT_STEP_LEVEL else finding.why
        usual = f", where rounding explains about {finding.expected:.0e}" if error and finding.expected else ""
        above = bool(error and finding.expected and error > 4 * finding.expected)
        summary = f"A real change in {place}: {why}{amount and f' ({amount}{usual * above})'}."
    elif finding.kind == "rounding":
        summary = f"Rounding only, from {place}{amount and f' ({amount})'}. {finding.why}."
    else:
        details = "; ".join(filter(None, (place, amount)))
        summary = unknown(finding.why + (details and f" ({details})")).summary
    return Size(
        kind=finding.kind,
        relative_error=error,
        step=finding.step,
        op=None if form is None else form.name,
        module=None if form is None else form.module,
        file=site.file if site else None,
        line=site.line if site else None,
        summary=summary,
    )
