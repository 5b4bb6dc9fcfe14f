"""`samebits.probe`: does this call repeat?"""

import operator
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from samebits.errors import SamebitsError
from samebits.runtime import inspection
from samebits.tools.probe.busy import busy_streams
from samebits.tools.probe.result import ProbeResult
from samebits.tools.probe.trial import CallRaised, Trial
from samebits.values.bits import distance
from samebits.values.contents import Contents
from samebits.values.tally import Tally, sees_planted_noise

_CPU_RUNS = 5  # A call sized for a GPU is slow there.


def probe(
    fn: Callable[..., object],
    /,
    *args: Any,
    runs: int = 50,
    backward: bool = False,
    busy: bool = False,
    cpu_control: bool = True,
) -> ProbeResult:
    """Call `fn(*args)` many times and count its distinct outputs, byte for byte.

    Each run gets fresh copies of the arguments and the same RNG state, under whatever flags are in force. The output
    is what the call returns, plus what it changes in its arguments and their gradients. The caller's arguments and
    RNG state are left as they were. One distinct output is evidence, not proof.

    Args:
        fn: Any callable. A module, a method of a module or tensor, and the arguments bound by `functools.partial`
            are copied like `args`. What a function closes over is shared by all runs.
        args: Positional arguments. Bind keyword arguments with `functools.partial`.
        runs: How many calls to compare; at least 2.
        backward: Also backpropagate a fixed random gradient from the result to the arguments that require grad.
        busy: Keep other CUDA streams busy meanwhile, to provoke races.
        cpu_control: For arguments on a GPU, make a few more runs with them on the CPU.

    Raises:
        SamebitsError: If the arguments can't be copied, or the output can't be compared or there is none. An error
            from `fn` is not raised but reported in the result.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass the function and its arguments: probe(torch.mv, a, x)")
    if not hasattr(runs, "__index__") or operator.index(runs) < 2:
        raise ValueError(f"runs is {runs!r}; give a whole number of at least 2, since one run can't vary")

    trial = Trial(fn, args, backward)
    gpu = min((device for device in trial.devices if device.type == "cuda"), key=str, default=None)
    try:
        with busy_streams(gpu) if busy else nullcontext():
            result = _repeat(trial, runs)[0]
        if result.raised:
            return result
        if torch.cuda.is_initialized() and not inspection.profiler_running():
            with suppress(CallRaised):
                result = replace(result, kernels=trial.kernels())
        if cpu_control and any(device.type != "cpu" for device in trial.devices):
            trial.restore_rng()
            result = replace(result, cpu=_on_cpu(fn, args, backward, min(runs, _CPU_RUNS)))
        return result
    finally:
        trial.restore_rng()


def _on_cpu(fn: Callable[..., object], args: tuple[Any, ...], backward: bool, runs: int) -> ProbeResult | None:
    try:
        result, first = _repeat(Trial(fn, args, backward, to_cpu=True), runs)
    except SamebitsError as error:
        return ProbeResult(distinct=0, runs=0, raised=f"{type(error).__name__}: {error}")
    # A function that moves its arguments back to the GPU makes no control.
    return result if all(tensor.is_cpu for tensor in first.tensors.values()) else None


def _repeat(trial: Trial, runs: int) -> tuple[ProbeResult, Contents]:
    """The findings, and the first run's output."""
    tally, planted_seen, raised = Tally(), False, None
    differing: dict[str, None] = {}
    ulps = absolute = 0.0
    for _ in range(runs):
        try:
            output = trial.run()
        except CallRaised as error:
            raised = str(error)
            break
        for path in tally.add(output):
            differing[path] = None
            both = path in output.tensors and path in tally.first.tensors
            if both and (gap := distance(tally.first.tensors[path], output.tensors[path])):
                ulps, absolute = max(ulps, gap[0]), max(absolute, gap[1])
        del output
        if tally.runs == 1:
            planted_seen = _planted_noise_control(tally.first)
    if tally.distinct == 1 and not raised and not tally.first.tensors:
        raise SamebitsError(
            "nothing to compare: the call returned no values and changed none of its arguments. "
            "Return what it computes, or pass what it writes to as an argument."
        )
    result = ProbeResult(
        distinct=tally.distinct + bool(raised and tally.runs),
        runs=tally.runs + bool(raised),
        differing=tuple(differing),
        max_ulps=ulps,
        max_abs=absolute,
        warnings=tuple(trial.warnings),
        raised=raised,
        planted_noise_seen=planted_seen,
    )
    return result, tally.first


def _planted_noise_control(output: Contents) -> bool:
    if not any(tensor.numel() for tensor in output.tensors.values()):
        return False
    if not sees_planted_noise(output):
        raise SamebitsError(
            "probe missed a bit that it flipped in a copy of this output, so its count can't be trusted. "
            "Return plain tensors, and run it outside any mode that changes how tensors compare."
        )
    return True
