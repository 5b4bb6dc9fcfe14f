"""Which kernels a call launches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile


@dataclass
class Kernel:
    name: str
    launches: float = 0
    microseconds: float = 0


def kernels_of(call: Callable[[], object], *, gpu: bool, calls: int = 1) -> list[Kernel]:
    """Launches and time per call of each GPU kernel, or else of each CPU op, in order of first launch."""
    if gpu:
        torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(calls):
            call()
        if gpu:
            torch.cuda.synchronize()
    found: dict[str, Kernel] = {}
    for event in sorted(profiler.events() or (), key=lambda event: event.time_range.start):
        if event.device_type == (DeviceType.CUDA if gpu else DeviceType.CPU) and not event.is_user_annotation:
            kernel = found.setdefault(event.name, Kernel(event.name))
            kernel.launches += 1
            kernel.microseconds += event.time_range.elapsed_us() if gpu else event.self_cpu_time_total
    return [Kernel(k.name, k.launches / calls, k.microseconds / calls) for k in found.values()]
