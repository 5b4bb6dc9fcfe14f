"""The sweep's worker process: probes each op that it is sent, under the mode and as stock PyTorch."""

import resource
import runpy
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import sweep_opinfo
import torch
from sweep_record import PLANTED, Record
from torch.utils._pytree import tree_leaves

import samebits
import samebits.catalog
from samebits.ops._core.calls import Unavailable, forward
from samebits.ops._core.draws import RandomDraw
from samebits.runtime import usage
from samebits.tools.bench.measure import summary
from samebits.tools.bench.results import is_refusal
from samebits.tools.probe.survey.jobs import call_for
from samebits.tools.probe.trial import CallRaised, Trial
from samebits.values.tally import Tally

CPU_MEMORY = 4 * 2**30
MOST_LATE = 10  # seconds
LISTED = {"raises": "refused", "varies": "varies"}


class Task(NamedTuple):
    record: Record
    # Takes the record, and yields calls: each a Call, and whether it is large enough for threads to race.
    calls: Callable
    weight: float = 1


class Poisoned(Exception):
    """After a device-side assertion or an illegal address, CUDA fails every later call of the process."""


def single(build, draw, _record):
    torch.manual_seed(0)
    yield build(draw), True


def planted(draw):
    """Changes the last bit of one element in a million, in every other run."""
    runs = iter(range(10**9))

    def call(x):
        x = x * 2
        x.view(torch.int32)[-1] ^= next(runs) % 2
        return x

    return forward(call, draw.values(draw.scaled(2**20)))


def tasks_of(options, device):
    draw = RandomDraw(device=device, scale=options.elements / 2**20)
    listed = {entry.name: LISTED.get(entry.under_mode, "") for entry in samebits.catalog.entries()}
    ours = {name: partial(call_for, name) for name in listed}
    for source in options.source:
        if source == "opinfo":
            for name, dtype, calls, weight in sweep_opinfo.tasks(options, device):
                expected = "varies" if name in sweep_opinfo.UNINITIALISED else ""
                yield Task(Record(name, source, dtype, expected=expected), calls, weight)
            continue
        path = Path(__file__).with_name("sweep_extra.py") if source == "extra" else Path(source)
        for name, build in (ours if source == "catalog" else runpy.run_path(str(path))["CALLS"]).items():
            expected = listed[name] if source == "catalog" else ""
            yield Task(Record(name, Path(source).name, "as built", expected=expected), partial(single, build, draw))


def repeat(call, runs):
    """The paths at which outputs differ. `samebits.probe` would also profile, and go on after a difference."""
    trial, tally = Trial(call.fn, call.args, call.backward), Tally()
    for _ in range(runs):
        if paths := tally.add(trial.run()):
            return paths
    if not any(tensor.numel() for tensor in tally.first.tensors.values()):
        raise CallRaised("its output is empty")
    return []


def describe(call):
    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)[:30]

    return " ".join(map(brief, tree_leaves(call.args)))[:200]


class Prober:
    def __init__(self, pipe, options, device):
        self.pipe, self.runs, self.device = pipe, options.runs, device

    def check_device(self, error):
        try:
            torch.ones((), device=self.device).item()
        except RuntimeError:
            raise Poisoned(summary(error)) from None

    def probe_op(self, task, record, seconds):
        end, before = time.monotonic() + seconds, usage.ran()
        try:
            for call, large in task.calls(record):
                self.probe_call(call, large, record)
                record.our_kernels = " ".join(sorted(name for name in usage.ran() - before if "/" not in name))
                self.pipe.send(("progress", record))
                # The first calls may spend the whole share on compiling kernels.
                late = time.monotonic() - end
                if late > MOST_LATE or (late > 0 and record.samples >= (6 if record.our_kernels else 2)):
                    break
        except Unavailable as lack:
            record.note("could not run", str(lack))
        except Poisoned:
            raise
        except Exception as error:
            self.check_device(error)
            record.note("could not run", summary(error))
        record.note("could not run", "it has no samples")

    def probe_call(self, call, large, record):
        runs = self.runs if record.source == "opinfo" else 4 * self.runs  # The others have one sample each.
        try:
            varied = repeat(call, runs if record.stock_varied != "yes" else 1)
        except Exception as error:
            self.check_device(error)
            if call.backward and record.source == "opinfo":  # Some ops, such as eig, reject a random gradient.
                return self.probe_call(replace(call, backward=False), large, record)
            return record.note("could not run", summary(error))
        record.stock_varied = "yes" if varied or record.stock_varied == "yes" else "no"
        try:
            with samebits.reproducible():
                paths = repeat(call, runs)
        except Exception as error:
            self.check_device(error)
            text = str(error).splitlines()[0].partition(", but you set")[0]
            if "OutOfMemory" in text or "can't allocate" in text:
                return record.note("could not run", text)
            record.note("refused" if is_refusal(text) else "breaks under the mode", f"{text}; on {describe(call)}")
        else:
            if paths:
                record.note("varies", f"at {', '.join(paths[:3])}; on {describe(call)}")
            record.note("no variation seen" if large else "could not be enlarged")
        record.samples += 1
        record.with_backward += call.backward
        record.largest_input = max(record.largest_input, sweep_opinfo.largest(call.args))


def prepare(options):
    warnings.simplefilter("ignore")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given but PyTorch sees no GPU")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # An enlarged input can have a vast output, which must fail in this process alone.
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(0.8 / options.workers)
        torch.set_num_threads(1)
    elif torch.get_num_threads() == 1:
        torch.set_num_threads(2)  # One thread has nothing to race with.
    # Its first use imports much, which must not count against an op's time.
    with samebits.reproducible():
        torch.manual_seed(0)
    tasks = [t for t in tasks_of(options, device) if not options.names or any(n in t.record.op for n in options.names)]
    if not tasks:
        raise ValueError(f"no op has {' or '.join(map(repr, options.names))} in its name")
    if device.type == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (CPU_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    draw = RandomDraw(device=device, scale=options.elements / 2**20)
    tasks.insert(0, Task(Record(PLANTED, "sweep", "float32"), partial(single, planted, draw)))
    for task in tasks:
        task.record.device = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        task.record.torch = str(torch.__version__)
    return device, tasks


def serve(pipe, options):
    try:
        device, tasks = prepare(options)
    except Exception as error:
        return pipe.send(("error", summary(error)))
    by_name = {task.record.key(): task for task in tasks}
    prober = Prober(pipe, options, device)
    pipe.send(("ready", [(task.record, task.weight) for task in tasks]))
    while True:
        try:
            record, seconds = pipe.recv()
            prober.probe_op(by_name[record.key()], record, seconds)
        except EOFError:
            return None
        except Poisoned as error:
            return pipe.send(("poisoned", str(error)))
        pipe.send(("done", record))
        if device.type == "cuda":
            torch.cuda.empty_cache()
