"""The steps of a survey that need torch. They run in the worker process."""

import warnings
from dataclasses import replace

import torch

from samebits.catalog import Entry
from samebits.errors import SamebitsError
from samebits.mode.scope import reproducible
from samebits.ops._core.calls import Call, Unavailable
from samebits.ops._core.draws import Draw, RandomDraw
from samebits.ops._core.samples import by_row, probed, samples
from samebits.runtime import usage
from samebits.tools.bench.measure import summary
from samebits.tools.bench.variants import CONTEXTS
from samebits.tools.probe.probing import probe
from samebits.tools.probe.result import ProbeResult
from samebits.tools.probe.survey.findings import ProbedEntry, Settings, judge, judge_rows
from samebits.tools.probe.survey.rows import differences

_CPU_SCALE = 1 / 16


def inputs_for(settings: Settings) -> Draw:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SamebitsError("--device cuda was given but PyTorch sees no GPU; leave it out to probe the CPU")
    device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return RandomDraw(device=device, scale=settings.scale or (1 if device.type == "cuda" else _CPU_SCALE))


def call_for(op: str, draw: Draw) -> Call:
    """All the samples that probe an op, as one call."""
    calls = {sample.name: sample(draw) for sample in samples(probed) if sample.op == op}

    def all_of_them(*args: tuple[object, ...]) -> object:
        return {name: call.fn(*each) for (name, call), each in zip(calls.items(), args, strict=True)}

    backward, cpu_control = any(x.backward for x in calls.values()), all(x.cpu_control for x in calls.values())
    return Call(all_of_them, tuple(call.args for call in calls.values()), backward, cpu_control=cpu_control)


def describe_machine(settings: Settings) -> dict[str, object]:
    gpu = inputs_for(settings).device.type == "cuda"
    # Under the mode, which must set its variables before CUDA starts, and which refuses a bad environment.
    with reproducible(across=settings.across):
        name = torch.cuda.get_device_name() if gpu else "CPU"
    machine = {"device": name, "gpu": gpu, "torch": str(torch.__version__), "threads": torch.get_num_threads()}
    return machine | {"across": settings.across}


def examine(entry: Entry, settings: Settings) -> ProbedEntry:
    draw = inputs_for(settings)
    gpu = draw.device.type == "cuda"
    if entry.across == "batches":
        return _examine_rows(entry, draw.device)

    def repeat(call: Call) -> ProbeResult:
        control = settings.cpu_control and call.cpu_control
        options = {"backward": call.backward, "cpu_control": control, "busy": gpu}
        result = probe(call.fn, *call.args, runs=settings.runs, **options)
        return replace(result, warnings=tuple(text for text in result.warnings if "determinis" in text))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Sparse .* (in beta|implicitly disabled)")
        try:
            with reproducible(across=settings.across):
                call = call_for(entry.name, draw)
                before = usage.ran()
                mode = repeat(call)
                ran = usage.ran() - before
            with CONTEXTS["default"]():
                default = repeat(call)
        except Unavailable as lack:
            return ProbedEntry(entry.name, "skipped", str(lack))
        except Exception as error:
            return ProbedEntry(entry.name, "failed", summary(error))
    mechanisms = tuple(sorted(name for name in ran if "/" in name))
    return ProbedEntry(entry.name, *judge(entry, default, mode, entry.name in ran, gpu), default, mode, mechanisms)


def _examine_rows(entry: Entry, device: torch.device) -> ProbedEntry:
    def changes(across: str) -> str:
        with reproducible(across=across):
            return ", ".join(dict.fromkeys(name for call in calls for name in differences(call)))

    try:
        calls = [sample(Draw(sample.name, device)) for sample in samples(by_row, "batches") if sample.op == entry.name]
        before = usage.ran()
        moved = changes("batches")
        mechanisms = tuple(sorted(name for name in usage.ran() - before if "/" in name))
        control = changes("runs")
    except Unavailable as lack:
        return ProbedEntry(entry.name, "skipped", str(lack))
    except Exception as error:
        return ProbedEntry(entry.name, "failed", summary(error))
    served = any(name.startswith(f"{entry.name}/") for name in mechanisms)
    return ProbedEntry(entry.name, *judge_rows(moved, control, served), mechanisms=mechanisms)
