"""`samebits.testing`, and the parts of the pytest plugin that need torch."""

import io
import platform
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from samebits.formats.trace.reading import Trace
from samebits.mode import machine
from samebits.mode.rng.checkpoint import rng_state, set_rng_state
from samebits.mode.settings import checked_integer
from samebits.runtime import flags, level
from samebits.tools.diff import traces
from samebits.tools.diff.conclusion import conclude
from samebits.tools.diff.result import DiffResult
from samebits.tools.probe.probing import probe
from samebits.tools.probe.trial import CallRaised, Trial
from samebits.tools.record import hooks, state
from samebits.tools.record.plan import Plan
from samebits.tools.record.start import mark_step, recording
from samebits.values.copies import tensors_in
from samebits.version import NUMERICS_VERSION

_State = TypeVar("_State")


def assert_reproducible(fn: Callable[..., object], /, *args: Any, runs: int = 5, backward: bool = False) -> None:
    """Fail unless `fn(*args)` gives the same bits in every run, and name the op and line where they part.

    The runs are those of `samebits.probe`: fresh copies of the arguments, the same RNG state, and the flags in force.
    """
    __tracebackhide__ = True
    found = probe(fn, *args, runs=runs, backward=backward, cpu_control=False)
    if found.distinct == 1 and not found.raised:
        return
    message = str(found)
    if not found.raised and hooks.session is None:
        trial = Trial(fn, args, backward)
        with suppress(CallRaised):
            where = compare_calls([trial.run] * runs)
            message += f"\n{where}" if where.verdict == "different" else ""
        trial.restore_rng()
    raise AssertionError(message)


def assert_resumable(
    build: Callable[[], _State],
    step: Callable[[_State, int], object],
    save: Callable[[_State], object],
    load: Callable[[_State, Any], object],
    *,
    steps: int = 6,
    at: int | None = None,
) -> None:
    """Fail unless a run that is saved, built anew and loaded computes what an unbroken run does.

    Args:
        build: Makes the model, the optimizer and whatever else a run holds, as the start of a process would.
        step: `step(state, number)` trains one step.
        save: Returns the checkpoint, which passes through `torch.save`.
        load: `load(state, checkpoint)` restores it into a newly built state.
        steps: The length of both runs.
        at: The number of steps before the break; by default half of them.
    """
    __tracebackhide__ = True
    steps = checked_integer("steps", steps, 2, 10**9)
    pause = steps // 2 if at is None else checked_integer("at", at, 1, steps - 1)
    start = rng_state()

    def run(resume: bool) -> None:
        with state.unwatched():
            set_rng_state(start)
        held = build()
        for number in range(steps):
            if resume and number == pause:
                buffer = io.BytesIO()
                torch.save(save(held), buffer)
                with state.unwatched():
                    set_rng_state(start)
                    checkpoint = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
                held = build()
                load(held, checkpoint)
            mark_step(step(held, number))
        # Buffers, such as running statistics, that no later op has read. A checkpoint may hold whole modules.
        mark_step([x for x in tensors_in(save(held)) if x.dtype != torch.uint8])

    try:
        result = compare_calls([lambda: run(False), lambda: run(True)])
        if result.verdict == "different":
            control = compare_calls([lambda: run(False)] * 2)
            if control.verdict == "different":
                raise AssertionError(f"Two unbroken runs differ already.\n{control}")
    finally:
        set_rng_state(start)
    if result.verdict != "identical":
        raise AssertionError(f"The run that resumed at step {pause} does not match the unbroken one.\n{result}")


def compare_calls(calls: Sequence[Callable[[], object]]) -> DiffResult:
    """Record the calls, and compare the first with each of the others, up to the first that isn't identical."""
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        recorded = []
        for number, call in enumerate(calls):
            path = Path(folder, str(number))
            with recording(Plan(str(path), thorough=True, files=None)):
                call()
            recorded.append(Trace(path))
            if number and (result := conclude(traces.compare(recorded[0], recorded[-1]))).verdict != "identical":
                break
    return result


def platform_key() -> str:
    """Names the platform that a golden digest holds for, by all that is known to change bits."""
    if level.current is level.Level.HARDWARE and not flags.warn_only():
        return f"any hardware, numerics {NUMERICS_VERSION}"
    software, gpu = machine.software(), machine.gpus()["device_name"]
    hardware = [software["cpu_model"], software["cpu_instruction_set"], f"{torch.get_num_threads()} threads", gpu]
    versions = [f"torch {torch.__version__}", f"numerics {NUMERICS_VERSION}"]
    return ", ".join(filter(None, [f"{platform.system()} {platform.machine()}", *hardware, *versions]))
