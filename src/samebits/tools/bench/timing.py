"""Time and memory of one call."""

import gc
import statistics
import time
from collections.abc import Callable

import torch


class Stopwatch:
    def __init__(self, device: torch.device, clock: Callable[[], float] = time.perf_counter) -> None:
        """`clock` serves on a CPU."""
        self.device, self.clock = device, clock
        self.gpu = device.type == "cuda"
        if self.gpu:
            self.start, self.end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self.stream = torch.cuda.current_stream()

    def time(self, call: Callable[[], object]) -> tuple[object, float]:
        """The call's output and its milliseconds. The GPU starts idle, so launch cost counts."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            if not self.gpu:
                began = self.clock()
                return call(), (self.clock() - began) * 1e3
            torch.cuda.synchronize()
            self.start.record(self.stream)
            output = call()
            self.end.record(self.stream)
            torch.cuda.synchronize()
            return output, self.start.elapsed_time(self.end)
        finally:
            if collecting:
                gc.enable()

    def time_and_memory(self, call: Callable[[], object]) -> tuple[object, float, float | None, float | None]:
        """Also the peak MiB above what was held before, and how much of that was freed again. GPU only."""
        if not self.gpu:
            return *self.time(call), None, None
        gc.collect(1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output, ms = self.time(call)
        peak = torch.cuda.max_memory_allocated()
        return output, ms, (peak - before) / 2**20, (peak - torch.cuda.memory_allocated()) / 2**20

    def copy_bandwidth(self) -> float:
        """GB/s, read plus written, of a copy far larger than the caches."""
        source = torch.rand(2**28 if self.gpu else 2**24, device=self.device)
        destination = source.clone()
        ms = statistics.median(self.time(lambda: destination.copy_(source))[1] for _ in range(11))
        return 2 * source.nbytes / ms / 1e6
