"""Times the variants of one workload in turn."""

import math
import statistics
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from samebits.ops._core.calls import Call
from samebits.runtime import usage
from samebits.tools.bench.results import Measurement, Settings, baseline, is_refusal
from samebits.tools.bench.timing import Stopwatch
from samebits.tools.bench.variants import CONTEXTS
from samebits.tools.bench.workload import for_one_variant
from samebits.values.contents import Contents, contents_of
from samebits.values.tally import Tally

ROUNDS = 10
MOST_RUNS = 200
# Comparing disturbs the caches, more so where outputs differ, so short workloads get most of their runs without it.
COMPARED_RUNS = 20

_Work = TypeVar("_Work")


def runs_for(variant: str, ms: float, budget: float) -> int:
    """As many calls as fit the budget. The two variants behind the verdict may overdraw it to get 20."""
    fit = 1e3 * budget / max(ms, 1e-3)
    fewest = min(20, max(5, 5 * fit)) if variant in ("default", "ieee", "samebits") else 3
    return int(min(MOST_RUNS, max(fewest, fit)))


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def _refused(error: Exception, variant: str) -> bool:
    if variant.startswith("flag") and "No available kernel" in str(error):
        return True  # How attention refuses, once the flag has ruled out the only backend allowed.
    return is_refusal(f"{type(error).__name__}: {error}")


def mechanisms_since(before: Counter[str]) -> list[str]:
    """Our kernels that have run since `usage.ran()` gave `before`."""
    ran = sorted(usage.ran() - before)
    return [name for name in ran if not any(other.startswith(f"{name}/") for other in ran)]


class Contender(Generic[_Work]):
    """One variant's call and what has been seen of it."""

    def __init__(self, variant: str, call: _Work, watch: Stopwatch) -> None:
        self.result = Measurement(variant)
        self.call, self.watch = call, watch
        self.tally = Tally()
        self.times: list[float] = []
        self.planned = 0

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            refused = _refused(error, self.result.variant)
            self.result = Measurement(self.result.variant, "raises" if refused else "failed", message=summary(error))
            self.planned = 0
            if not refused:
                traceback.print_exception(error, limit=-4)

    def finish(self) -> Measurement:
        if self.result.status != "ok":
            return self.result
        low, median, high = statistics.quantiles(self.times, n=4, method="inclusive")
        timed = replace(self.result, ms=median, ms_q1=low, ms_q3=high, timed_runs=len(self.times))
        return replace(timed, distinct=self.tally.distinct, runs=self.tally.runs)


class _Repeated(Contender[Call]):
    """Of a workload with one input."""

    def warm_up(self, budget: float) -> None:
        result = self.result
        with self.noting_errors(), CONTEXTS[result.variant]():
            self.call = for_one_variant(self.call, result.variant)
            self.tally.add(contents_of(self.call()))
            self.call()  # samebits takes note of a call's launches when it meets the call again.
            before = usage.ran()
            output, ms, result.peak_mib, result.scratch_mib = self.watch.time_and_memory(self.call)
            result.mechanisms = mechanisms_since(before)
            self.tally.add(contents_of(output))
            # That call followed a garbage collection, which slows a short one severalfold.
            self.planned = runs_for(result.variant, ms if ms > 5 else self.watch.time(self.call)[1], budget)

    def take_turn(self, round_number: int) -> None:
        due = math.ceil(self.planned * (round_number + 1) / ROUNDS) - len(self.times)
        if due <= 0:
            return
        with (
            self.noting_errors(),
            CONTEXTS[self.result.variant](),
            torch.compiler.set_stance("fail_on_recompile") if self.call.compiled else nullcontext(),
        ):
            for _ in range(due):
                output, ms = self.watch.time(self.call)
                self.times.append(ms)
                if self.tally.runs < COMPARED_RUNS:
                    self.tally.add(contents_of(output))
                del output  # Or the next call would have to allocate beside it.


def measure(call: Call, settings: Settings, watch: Stopwatch, copy_gb_per_s: float) -> dict[str, Measurement]:
    contenders = {variant: _Repeated(variant, call, watch) for variant in settings.variants}
    for contender in contenders.values():
        contender.warm_up(settings.budget)
    order = list(contenders.values())
    for round_number in range(ROUNDS):
        # Back and forth, so that no variant always follows the same one.
        for contender in order[:: -1 if round_number % 2 else 1]:
            contender.take_turn(round_number)

    results = {variant: contender.finish() for variant, contender in contenders.items()}
    base = baseline(results)
    default_ms = results[base].ms if base in results else None
    for variant, result in results.items():
        if result.ms and call.least_bytes:
            result.bandwidth_share = call.least_bytes / result.ms / 1e6 / copy_gb_per_s
        if result.ms and default_ms:
            result.ratio = result.ms / default_ms
            result.gap_to_default = gap(contenders[variant].tally.first, contenders[base].tally.first)
    return results


def gap(output: Contents, reference: Contents) -> float | None:
    """|output - reference| / |reference| over all tensors, to expose a kernel that is fast and wrong."""
    shapes = [{path: tensor.shape for path, tensor in each.tensors.items()} for each in (output, reference)]
    if shapes[0] != shapes[1]:
        return math.inf
    pairs = [(output.tensors[path].double(), tensor.double()) for path, tensor in reference.tensors.items()]
    size = math.hypot(*(float(wanted.norm()) for _, wanted in pairs))
    return math.hypot(*(float((got - wanted).norm()) for got, wanted in pairs)) / size if size else None
