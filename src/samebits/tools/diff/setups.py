"""Suspects among what two runs were set up with: hardware, switches, threads, ranks, batches and buckets."""

from collections.abc import Iterator

from samebits.formats.trace.model import Form
from samebits.tools.diff import environments, sources
from samebits.tools.diff.changes import shape_of
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.streams import Difference
from samebits.tools.diff.suspect import Intervention, Kind, Suspect
from samebits.tools.diff.traces import Comparison

_RELEASES = ("pytorch_version", "numerics_version")
_SWITCHES = ("deterministic", "default_dtype")
# By whether the op ran on a GPU.
_HARDWARE = {True: ("device_name", "cuda_version", "cudnn_version"), False: ("cpu_instruction_set",)}
_SETTINGS = {
    True: (
        *("cudnn_deterministic", "cudnn_benchmark", "cudnn_attention"),
        *("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "NCCL_ALGO", "NCCL_PROTO"),
    ),
    False: ("mkldnn", "ONEDNN_MAX_CPU_ISA", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
}
_PRODUCTS = ("mm", "mv", "conv", "linear", "rnn", "attention", "linalg", "compiled.", "triton.")
_ESCAPED = "If `warn_only` let this op run, use another. If not, the fault is samebits': please report it."


def devices(found: Comparison, difference: Difference) -> set[bool]:
    """Whether it arose on a GPU; both if that isn't known."""
    events = difference.events or ()
    if difference.form.kind == "op" and events and 1 not in (difference.a.version, difference.b.version):
        return {any(value.label == "gpu" for value in event.form.inputs + event.form.outputs) for event in events}
    return {False, any(trace.environment.get("device_name") for trace in (found.a, found.b))}


def settings(found: Comparison, difference: Difference, clues: Clues) -> Iterator[Suspect]:
    """Those that differ between the runs and can change an op's bits."""
    a, b = (environments.of_trace(trace, difference.step, difference.a.rank) for trace in (found.a, found.b))
    changed = {each.name: f"{each.name} {each.a} and {each.b}" for each in environments.differing(a, b)}
    form, where = difference.form, sorted(devices(found, difference), reverse=True)
    op = f"ran {form.name}" if form.kind == "op" else "ran a step"
    moved = form.kind == "op" and difference.a.version > 1 and difference.b.version > 1 and len(where) > 1
    if a.get("across") == b.get("across") == "hardware":
        yield from _across_hardware(form, op, changed | ({"device": "the CPU and a GPU"} if moved else {}))
        return
    if moved:
        yield Suspect(Kind.ENVIRONMENT, form.site, f"{op} on the CPU in one run and on a GPU in the other")
    for name in (*(name for gpu in where for name in _HARDWARE[gpu]), *_RELEASES):
        if name in changed:
            yield Suspect(Kind.ENVIRONMENT, form.site, f"{op} with {changed[name]}")
    yield from levels(found, difference, op)
    precision = [name for name in changed if name.startswith("tf32 ") or "TF32" in name or "F32_DEFAULT" in name]
    if precision and (form.kind != "op" or any(word in form.name for word in _PRODUCTS)):
        setter = clues.setter("tf32")
        what = changed[precision[0]].removeprefix("tf32 ")
        yield Suspect(Kind.TF32, setter or form.site, f"{'set' if setter else f'{op} with'} {what}")
    if "threads" in changed and False in where:
        setter, counts = clues.setter("threads"), f"{a['threads']} and {b['threads']} CPU threads"
        summary = f"chose {counts}" if setter else f"{op} on {counts}, and its sums are split by thread"
        yield Suspect(Kind.THREADS, setter or form.site, summary)
    for name in (*_SWITCHES, *(name for gpu in where for name in _SETTINGS[gpu])):
        if name in changed:
            why = ", which limits oneDNN's instruction set" * name.endswith("_ISA")
            yield Suspect(Kind.SETTING, form.site, f"{op} with {changed[name]}{why}")
    if "cpu_model" in changed and False in where:
        summary = f"{op} with {changed['cpu_model']}, for which oneDNN and MKL choose their instruction sets"
        yield Suspect(Kind.ENVIRONMENT, form.site, summary)
    if a.get("cudnn_benchmark") and "convolution" in form.name and True in where:
        summary = f"{op} with cudnn.benchmark on, which picks algorithms by timing"
        advice = "Leave `torch.backends.cudnn.benchmark` off, or use `samebits run`."
        yield Suspect(Kind.SETTING, form.site, summary, Intervention("benchmark"), advice)


def _across_hardware(form: Form, op: str, changed: dict[str, str]) -> Iterator[Suspect]:
    """The machine is no cause at this level. If it is all that differs, something has escaped the level."""
    if "numerics_version" in changed:
        advice = "Use releases of samebits with one numerics version."
        yield Suspect(Kind.ENVIRONMENT, form.site, f"{op} with {changed['numerics_version']}", advice=advice)
    yield from (Suspect(Kind.SETTING, form.site, f"{op} with {changed[name]}") for name in _SWITCHES if name in changed)
    names = ("device", "device_name", "cpu_instruction_set", "threads", "pytorch_version", "cpu_model")
    if form.kind == "op" and (name := next((name for name in names if name in changed), None)):
        summary = f'{op} with {changed[name]}, which must not matter under across="hardware"'
        yield Suspect(Kind.KERNEL, form.site, summary, advice=_ESCAPED)


def levels(found: Comparison, difference: Difference, did: str) -> Iterator[Suspect]:
    sides = (environments.of_trace(trace, difference.step, difference.a.rank) for trace in (found.a, found.b))
    a, b = (side.get("across") for side in sides)
    if {"batches", "hardware"} & {a, b} and a != b:
        both = _both(*(f'across="{level}"' if level else "no mode" for level in (a, b)))
        yield Suspect(Kind.SETTING, difference.form.site, f"{did} with {both}, which have other kernels")


def sizes(found: Comparison, difference: Difference, clues: Clues) -> Iterator[Suspect]:
    """Numbers of ranks, rows and bytes that the script was seen to choose differently."""
    form = difference.form
    ranks = [len({stream.rank for stream in trace.ordered}) for trace in (found.a, found.b)]
    if (worlds := clues.settings("world")) is not None:
        ranks = [int(note.value) for note in worlds if note.value.isdecimal()]
    if len(set(ranks)) > 1:
        site = next((note.site for note in clues.notes("world")), form.site)
        yield Suspect(Kind.WORLD_SIZE, site, f"ran with a world size of {_both(*ranks)}")
    if (batches := clues.settings("batching")) is not None:
        summary = f"made a loader with a batch size of {_both(batches[0].value, batches[1].value)}"
        yield Suspect(Kind.BATCH_SIZE, batches[0].site, summary)
    if form.phase in ("collective", "backward") or form.kind == "gradients":
        if (caps := clues.settings("buckets")) is not None:
            sizes = _both(f"{caps[0].value} MiB", f"{caps[1].value} MiB")
            summary = f"gave DDP buckets of {sizes}, which order the sums of its all-reduce"
            yield Suspect(Kind.BUCKETS, caps[0].site, summary)
        elif any(clues.skipped) and form.kind in ("collective", "gradients"):
            summary = "wrapped the model anew on resuming, and DDP's first step has other buckets than its later ones"
            yield from (Suspect(Kind.BUCKETS, note.site, summary) for note in clues.notes("buckets")[:1])
    if form.kind == "batch" and clues.settings("loader") is not None:
        yield sources.loader_draw(clues)


def rows(difference: Difference) -> Iterator[Suspect]:
    """For tensors that differ in their first dimension alone."""
    forms = [event.form for event in difference.events or ()]
    tensors = ([value for value in form.inputs + form.outputs if "[" in value.type] for form in forms)
    shapes = (map(shape_of, pair) for pair in zip(*tensors, strict=False))
    x, y = next(((x, y) for x, y in shapes if x != y), ([], []))
    if x and y and x[1:] == y[1:]:
        counts = _both(x[0], y[0])
        yield Suspect(Kind.BATCH_SIZE, difference.form.site, f"got a batch of another shape: its size is {counts}")


def _both(first: object, second: object) -> str:
    return f"{first} in one run and {second} in the other"
