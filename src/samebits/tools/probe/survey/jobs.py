"""The steps of a survey that need torch. They run in the worker process."""

import warnings
from dataclasses import replace

import torch

from samebits.catalog import Entry
from samebits.errors import SamebitsError
from samebits.runtime import usage
from samebits.tools.bench.measure import summary
from samebits.tools.bench.variants import CONTEXTS
from samebits.tools.bench.workload import Inputs
from samebits.tools.probe.probing import probe
from samebits.tools.probe.result import ProbeResult
from samebits.tools.probe.survey import moe, ours, recurrent, stock, vocabulary
from samebits.tools.probe.survey.call import Probe, Unavailable
from samebits.tools.probe.survey.findings import Finding, Settings, judge

CALLS = ours.CALLS | moe.CALLS | recurrent.CALLS | stock.CALLS | vocabulary.CALLS

_CPU_SCALE = 1 / 16


def inputs_for(settings: Settings) -> Inputs:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SamebitsError("--device cuda was given but PyTorch sees no GPU; leave it out to probe the CPU")
    device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Inputs(device, settings.scale or (1 if device.type == "cuda" else _CPU_SCALE))


def describe_machine(settings: Settings) -> dict[str, object]:
    gpu = inputs_for(settings).device.type == "cuda"
    # Under the mode, which must set its variables before CUDA starts, and which refuses a bad environment.
    with CONTEXTS["samebits"]():
        name = torch.cuda.get_device_name() if gpu else "CPU"
    return {"device": name, "gpu": gpu, "torch": str(torch.__version__), "threads": torch.get_num_threads()}


def examine(entry: Entry, settings: Settings) -> Finding:
    draw = inputs_for(settings)
    gpu = draw.device.type == "cuda"

    def repeat(call: Probe) -> ProbeResult:
        control = settings.cpu_control and call.cpu_control
        options = {"backward": call.backward, "cpu_control": control, "busy": gpu}
        result = probe(call.fn, *call.args, runs=settings.runs, **options)
        return replace(result, warnings=tuple(text for text in result.warnings if "determinis" in text))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Sparse .* (in beta|implicitly disabled)")
        try:
            with CONTEXTS["samebits"]():
                call = CALLS[entry.name](draw)
                before = usage.ran.copy()
                mode = repeat(call)
                ran = usage.ran - before
            with CONTEXTS["default"]():
                default = repeat(call)
        except Unavailable as lack:
            return Finding(entry.name, "skipped", str(lack))
        except Exception as error:
            return Finding(entry.name, "failed", summary(error))
    mechanisms = tuple(sorted(name for name in ran if "/" in name))
    return Finding(entry.name, *judge(entry, default, mode, entry.name in ran, gpu), default, mode, mechanisms)
