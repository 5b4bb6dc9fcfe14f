"""The steps of a benchmark run that need torch. They run in the worker process."""

import gc
import platform
import time
import traceback
import warnings
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import torch

from samebits.errors import SamebitsError, SamebitsWarning
from samebits.ops._core.calls import Call
from samebits.ops._core.draws import RandomDraw
from samebits.runtime.plans import launcher
from samebits.runtime.profiling import kernels_of
from samebits.tools.bench import variants as contexts
from samebits.tools.bench.measure import measure, summary
from samebits.tools.bench.ordinary.pairing import measure_program, measure_sweep
from samebits.tools.bench.ordinary.program import Program, Sweep
from samebits.tools.bench.results import PEER, REPDL, Machine, Row, Settings
from samebits.tools.bench.targets import Target
from samebits.tools.bench.timing import Stopwatch
from samebits.tools.bench.variants import CONTEXTS, ORDINARY_CONTEXTS
from samebits.tools.bench.workload import build, for_one_variant
from samebits.version import NUMERICS_VERSION, __version__


def _device(settings: Settings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SamebitsError("--device cuda was given but PyTorch sees no GPU; try --device cpu --scale 0.01")
    return torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _settings_for(target: Target, settings: Settings) -> Settings:
    settings = replace(settings, device="cpu") if target.on_cpu else settings
    # The peers are timed on a GPU alone, and RepDL has the layers of one model.
    left_out = [PEER, REPDL] if _device(settings).type == "cpu" else [] if target.suits_repdl else [REPDL]
    return replace(settings, variants=tuple(name for name in settings.variants if name not in left_out))


def _build(target: Target, settings: Settings) -> Call | Program:
    gc.collect(1)  # Frees the last workload's inputs, without a walk over all of torch's objects.
    warnings.filterwarnings("ignore", r"Sparse .* (in beta|implicitly disabled)|.* is in beta")
    # All variants share one process, and so the cuBLAS workspace that PyTorch comes with.
    warnings.filterwarnings("ignore", ".*CUBLAS_WORKSPACE_CONFIG", SamebitsWarning)
    contexts.across = settings.across_for(target)
    # The mode's first entry drops all compiled code, which would by then hold the default's.
    with CONTEXTS["samebits"]():
        pass
    return build(target.workload, RandomDraw(device=_device(settings), scale=settings.scale))


def describe_machine(settings: Settings) -> Machine:
    device = _device(settings)
    return Machine(
        device=torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({platform.machine()})",
        torch=str(torch.__version__),
        triton=next((found.version for found in metadata.distributions(name="triton")), None),
        cuda=torch.version.cuda,
        python=platform.python_version(),
        samebits=__version__,
        numerics_version=NUMERICS_VERSION,
        scale=settings.scale,
        copy_gb_per_s=Stopwatch(device).copy_bandwidth(),
        timestamp_utc=datetime.now(UTC).isoformat(timespec="seconds"),
        across=settings.across,
    )


def time_workload(target: Target, settings: Settings, machine: Machine) -> Row:
    try:
        launcher.attach_all(build=True)
        settings = _settings_for(target, settings)
        # With one thread, the process's own time leaves out what other programs take.
        alone = target.area == "hardware" and torch.get_num_threads() == 1
        watch = Stopwatch(_device(settings), time.process_time if alone else time.perf_counter)
        call = _build(target, settings)
        if isinstance(call, Sweep):
            means, parts = measure_sweep(call, settings, watch)
            row = replace(Row.of(target, means), parts=parts)
        elif isinstance(call, Program):
            row = Row.of(target, measure_program(call, settings, watch))
        else:
            row = Row.of(target, measure(call, settings, watch, machine.copy_gb_per_s))
            row.least_bytes = call.least_bytes
    except Exception as error:
        if not isinstance(error, SamebitsError):
            traceback.print_exception(error, limit=-4)
        return Row.failure(target, settings, summary(error))
    if (watch.gpu or target.on_cpu) and settings.scale == 1 and settings.across_for(target) == target.across:
        row.judge()
    return row


def profile_workload(target: Target, settings: Settings, variants: list[str]) -> dict[str, list[dict[str, Any]]]:
    """Each variant's kernels, as plain data that a process without torch can load."""
    settings = _settings_for(target, settings)
    built, found = _build(target, settings), {}
    for variant in variants:
        with (ORDINARY_CONTEXTS if isinstance(built, Program) else CONTEXTS)[variant]():
            call = for_one_variant(built)
            call()
            kernels = kernels_of(call, gpu=_device(settings).type == "cuda", calls=3)
        found[variant] = [asdict(kernel) for kernel in kernels]
    return found


def device_works(settings: Settings) -> bool:
    """False after an error, such as an illegal address, that CUDA repeats for the rest of the process."""
    try:
        return bool(torch.ones((), device=_device(settings)))
    except RuntimeError:
        return False
