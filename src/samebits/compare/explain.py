"""From the first difference to its suspects, likeliest first."""

from collections.abc import Iterator
from itertools import chain

from samebits.catalog.lookup import entry_for
from samebits.compare import environments, provenance
from samebits.compare.changes import Changes
from samebits.compare.clues import Clues, unwritten
from samebits.compare.streams import Difference
from samebits.compare.suspect import Suspect
from samebits.compare.traces import Comparison
from samebits.trace.model import Form, Site

_HARDWARE = (
    "device_name",
    "pytorch_version",
    "cuda_version",
    "cudnn_version",
    "cpu_instruction_set",
    "numerics_version",
)
_SWITCHES = ("deterministic", "cudnn_deterministic", "cudnn_benchmark", "cudnn_attention", "default_dtype", "mkldnn")
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "MKL_CBWR", "NCCL_ALGO", "NCCL_PROTO", "cpu_model")
_PRODUCTS = ("mm", "mv", "conv", "linear", "rnn", "attention", "linalg", "compiled.", "triton.")


def clues_of(found: Comparison, library: str = "") -> Clues:
    difference = found.difference
    assert difference is not None
    skipped = next((pair.skipped for pair in found.pairs if pair.a is difference.a), (0, 0))
    steps = None if difference.step is None else (difference.step, difference.step - skipped[0] + skipped[1])
    # Other ranks' notes can't explain what began on this one. A parent's and a worker's have no rank to trust.
    a, b = (
        sorted(
            (n for s in trace.streams if s.rank == difference.a.rank or s.helper or not s.steps for n in s.notes),
            key=lambda note: note.time,
        )
        for trace in (found.a, found.b)
    )
    return Clues(a, b, steps, library)


def suspects_of(found: Comparison) -> list[Suspect]:
    distinct: dict[object, Suspect] = {}
    for suspect in chain(clues_of(found).leftovers(), _suspects(found)):
        distinct.setdefault((suspect.kind, suspect.site and suspect.site[:2]), suspect)
    return list(distinct.values())


def _suspects(found: Comparison) -> Iterator[Suspect]:
    difference, clues = found.difference, clues_of(found)
    assert difference is not None
    changes, form = difference.changes, difference.form
    if changes is None:
        yield from _sources(clues, orders_first=True)
        yield from chain(clues.branches(), clues.states())
        yield _branch(difference)
        return
    for event, number in reversed(difference.raw_kernels if changes.loose_inputs else []):
        yield _kernel(event.form, event.step, number)
    if any(value.type == "generator" for value in changes.inputs):
        yield from _generator_state(found, difference)
        return
    if form.name == "aten.lift_fresh.default" or form.kind != "op" or changes.inputs:
        yield from _arrived(found, difference, changes, clues)
        return
    if changes.loose_inputs:
        yield from (unwritten(value.site) for value in changes.loose_inputs)
        yield from _sources(clues, orders_first=False)
        return
    if difference.step is None:
        # A tally holds no inputs.
        yield from _sources(clues, orders_first=False)
    yield from _settings(found, difference, clues)
    if difference.step is None and entry_for(form.name, False) is None:
        yield Suspect("data", form.site, f"ran {form.name} on inputs that may differ; only its results are recorded")
    yield _kernel(form, difference.step, difference.number)


def _arrived(found: Comparison, difference: Difference, changes: Changes, clues: Clues) -> Iterator[Suspect]:
    """The values differed before this event saw them."""
    form, value = difference.form, (changes.inputs or changes.outputs)[0]
    if form.kind == "received":
        yield from _settings(found, difference, clues)
        yield Suspect("kernel", form.site, f"ran {form.name}, which gave different results for equal inputs")
        return
    if value.origin in ("allocated", "pointer") and form.kind == "result":
        yield unwritten(value.site)
    if form.phase == "optimizer" or form.kind == "weights":
        yield from clues.lost_update(numbers=value.type == "scalars" or not difference.with_ops)
    if difference.with_ops and form.kind != "batch" and (readings := provenance.first_changed(difference)):
        if provenance.made_in_one_run(difference, readings):
            yield from chain(_sources(clues, orders_first=True), clues.branches())
            yield _branch(difference)
            return
        if provenance.written_unseen(difference, readings):
            yield Suspect("hidden_kernel", value.site, "has a tensor that code outside PyTorch's view then wrote to")
            yield from _sources(clues, orders_first=False)
            return
    if not difference.with_ops and form.kind != "batch":
        yield from _settings(found, difference, clues)
        yield from chain(clues.lost_draws(), clues.checkpoint("torch")) if form.kind == "loss" else ()
    yield from _sources(clues, orders_first=changes.reordered, memory=False)
    yield from chain(clues.states(), clues.entropy(), clues.lost_draws(), clues.lost_data(), clues.uninitialised())
    site = value.site if value.origin in ("python", "numpy") and value.site else form.site
    if changes.reordered:
        yield Suspect("order", site, "got the same items in another order")
    elif difference.with_ops or form.kind == "batch":
        yield Suspect("data", site, "got different numbers" if value.type == "scalars" else "got different data")


def _sources(clues: Clues, orders_first: bool, memory: bool = True) -> Iterator[Suspect]:
    """What can make values differ outside torch. Those seen to differ between the runs come first."""
    yield from clues.orders()
    yield from clues.seeds()
    first, second = (clues.completions, clues.unseeded) if orders_first else (clues.unseeded, clues.completions)
    yield from chain(clues.shared(), first(), second(), clues.gatherings(), clues.uninitialised() if memory else ())


def _generator_state(found: Comparison, difference: Difference) -> Iterator[Suspect]:
    clues = clues_of(found, "torch")
    yield from chain(clues.orders(), clues.seeds(), clues.unseeded(), clues.shared(), clues.checkpoint("torch"))
    # What decided on an extra draw, or made a seed.
    yield from chain(_sources(clues_of(found), orders_first=False), clues.branches()) if difference.gaps else ()
    for gap in difference.gaps:
        for event in gap.a + gap.b:
            if any(value.type == "generator" for value in event.form.inputs):
                yield Suspect(
                    "rng_state", event.form.site, "drew random numbers in one run only, which shifts later draws"
                )
    yield Suspect("rng_state", difference.form.site, "found torch's generator in another state")


def _settings(found: Comparison, difference: Difference, clues: Clues) -> Iterator[Suspect]:
    """Settings that differ between the runs and can change an op's bits."""
    a, b = (environments.of_trace(trace, difference.step, difference.a.rank) for trace in (found.a, found.b))
    changed = {each.name: f"{each.name} {each.a} and {each.b}" for each in environments.differing(a, b)}
    form = difference.form
    op = f"ran {form.name}" if form.kind == "op" else "ran a step"
    for name in _HARDWARE:
        if name in changed:
            yield Suspect("environment", form.site, f"{op} with {changed[name]}")
    precision = [name for name in changed if name.startswith("tf32 ") or "TF32" in name or "F32_DEFAULT" in name]
    if precision and (form.kind != "op" or any(word in form.name for word in _PRODUCTS)):
        setter = clues.setter("tf32")
        what = changed[precision[0]].removeprefix("tf32 ")
        yield Suspect("tf32", setter or form.site, f"{'set' if setter else f'{op} with'} {what}")
    if "threads" in changed:
        setter, counts = clues.setter("threads"), f"{a['threads']} and {b['threads']} CPU threads"
        summary = f"chose {counts}" if setter else f"{op} on {counts}, and its sums are split by thread"
        yield Suspect("threads", setter or form.site, summary)
    for name in _SWITCHES + _VARIABLES:
        if name in changed:
            yield Suspect("setting", form.site, f"{op} with {changed[name]}")
    if a.get("cudnn_benchmark") and "convolution" in form.name:
        yield Suspect(
            "setting", form.site, f"{op} with cudnn.benchmark on, which picks algorithms by timing", "benchmark"
        )


def _kernel(form: Form, step: int | None, number: int) -> Suspect:
    phase = " in its backward pass" if form.phase == "backward" else ""
    summary = f"ran {form.name}{phase}, which gives different results for equal inputs"
    kind = "kernel" if form.name.startswith(("aten.", "compiled.", "higher_order.")) else "hidden_kernel"
    return Suspect(kind, form.site, summary, replay=None if step is None else (form, step, number))


def _branch(difference: Difference) -> Suspect:
    gap = difference.gaps[-1] if difference.gaps else None
    forms = [event.form for event in (gap.a[:1] + gap.b[:1] if gap else [])] + [difference.form]
    # Whole steps are decided on by the training loop, and not inside the model.
    if gap and any(event.form.kind == "weights" for event in gap.a + gap.b):
        loop = (event.form for event in gap.a + gap.b if event.form.phase != "backward" and not event.form.module)
        forms = [form for form in loop if form.site and form.site.branch][:1] or forms
    sites = [form.site for form in forms]
    branches: list[Site] = [site.branch for site in sites if site is not None and site.branch is not None]
    if branches:
        return Suspect("control_flow", max(branches, key=lambda site: site.line), "went another way")
    return Suspect("control_flow", sites[0], "ran in one run and not in the other")
