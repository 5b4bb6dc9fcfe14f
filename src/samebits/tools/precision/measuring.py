"""Makes one call again in float64, in float32 and in TF32, and compares errors and times."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.mode.precision.scope import precision
from samebits.runtime import graphs, libraries
from samebits.tools.precision import emulation
from samebits.tools.precision.calls import Call

_TIMED_CALLS = 3
_CLEARLY_WORSE = 20


class _Thread(threading.local):
    # Inside a watched op or a measurement, whose own ops are not the program's.
    inside = False
    # Whether the factors of those ops are to be rounded to TF32.
    rounding = False


thread = _Thread()


class Sample(NamedTuple):
    error_tf32: float
    error_ieee: float
    capable: bool


@cache
def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def relative_error(found: list[Tensor], exact: list[Tensor]) -> float:
    """The worst over the outputs. What is not finite in the exact result doesn't count."""
    worst = 0.0
    for x, y in zip(found, exact, strict=True):
        gap, size = torch.stack([torch.linalg.vector_norm(x - y), torch.linalg.vector_norm(y)]).tolist()
        if not math.isfinite(gap + size):
            finite = y.isfinite()
            gap, size = (float(torch.linalg.vector_norm(z[finite])) for z in (x - y, y))
        if size:
            worst = max(worst, min(gap / size, 1e30) if math.isfinite(gap) else 1e30)
    return worst


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Keeps a measurement on this thread, and out of the program's autocast, warnings, modes and hooks."""
    with (
        graphs.unobserved(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def emulated(call: Call) -> Sample:
    wide = call.widened()
    exact = wide()
    ieee = relative_error(call(), exact)
    if not call.op.would_use(*call.args):
        return Sample(ieee, ieee, False)
    thread.rounding = True
    try:
        # In float64, where a CPU builds recurrent layers from plain matmuls too.
        return Sample(math.hypot(relative_error(wide(), exact), ieee), ieee, True)
    finally:
        thread.rounding = False


def measured(call: Call, capable: bool | None) -> Sample:
    """`capable` is what an earlier sample of the same shapes found."""
    # cuDNN would spend longer planning a float64 kernel than PyTorch's own takes to run.
    with libraries.without_cudnn():
        exact = call.widened()()
    with precision("ieee"):
        ieee = relative_error(call(), exact)
    with precision("tf32"):
        tf32 = relative_error(call(), exact)
    del exact
    if tf32 > _CLEARLY_WORSE * max(ieee, 1e-7):
        capable = True
    elif capable is None and call.op.factors is not None and tf32 != ieee:
        # Rounding errors can average out. A kernel that drops the low bits doesn't notice when they change.
        capable = _CLEARLY_WORSE * _moved_by_a_nudge(call, "tf32") < _moved_by_a_nudge(call, "ieee")
    return Sample(tf32, ieee, bool(capable))


def _moved_by_a_nudge(call: Call, choice: str) -> float:
    with precision(choice):
        return relative_error(call.with_factors(emulation.nudged)(), call.with_factors(emulation.rounded)())


def seconds(call: Call, device: torch.device) -> tuple[float, float]:
    """For one call with TF32 and one without. `measured` has warmed both up."""
    marks = []
    with torch.cuda.device(device):
        for choice in ("tf32", "ieee"):
            with precision(choice):
                marks.append([torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_CALLS + 1)])
                for number, mark in enumerate(marks[-1]):
                    if number:
                        call()
                    mark.record()
        marks[-1][-1].synchronize()
    tf32, ieee = (min(a.elapsed_time(b) for a, b in pairwise(each)) / 1e3 for each in marks)
    return tf32, ieee
