"""Times the variants of an ordinary program in short turns on the same batches, and compares them turn by turn."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from samebits.runtime import usage
from samebits.tools.bench.measure import Contender, gap, mechanisms_since
from samebits.tools.bench.ordinary.program import Program, Sweep
from samebits.tools.bench.results import Measurement, Parts, Settings, baseline
from samebits.tools.bench.timing import Stopwatch
from samebits.tools.bench.variants import ORDINARY_CONTEXTS
from samebits.tools.bench.workload import for_one_variant
from samebits.values.contents import contents_of

STEPS_IN_A_TURN = 3
FEWEST_ROUNDS = 6
# Timing ends once this many rounds give ratios with this standard error, or once the budget is spent this many times.
ENOUGH_ROUNDS, STEADY, BUDGETS = 10, 0.005, 4


def _seed() -> None:
    """Dropout and sampling then do the same work in every variant. Libraries draw from all three generators."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


class _Paired(Contender[Program]):
    """Its `times` hold each turn's mean."""

    def __init__(self, variant: str, call: Program, watch: Stopwatch) -> None:
        super().__init__(variant, call, watch)
        # For each turn, the time of each of its steps.
        self.steps: list[list[float]] = []

    def see_every_batch(self) -> None:
        """Kernels are compiled, and cuDNN tunes itself for each size and on each thread."""
        with self.noting_errors(), ORDINARY_CONTEXTS[self.result.variant]():
            for batch in range(len(self.call.batches)):
                _seed()
                self.call(batch)

    def measure_memory(self) -> None:
        """Also refills the allocator's cache, which cuDNN empties when it tunes."""
        with self.noting_errors(), ORDINARY_CONTEXTS[self.result.variant]():
            before, found = usage.ran(), []
            for batch in range(len(self.call.batches)):
                _seed()
                found.append(self.watch.time_and_memory(partial(self.call, batch))[2:])
            self.result.peak_mib, self.result.scratch_mib = max(found, key=lambda memory: memory[0] or 0)
            self.result.mechanisms = mechanisms_since(before)

    def take_turn(self, batches: Sequence[int]) -> None:
        with (
            self.noting_errors(),
            ORDINARY_CONTEXTS[self.result.variant](),
            torch.compiler.set_stance("fail_on_recompile") if self.call.compiled else nullcontext(),
        ):
            # The first step after a change of variant is slow. So it isn't timed, and serves to compare outputs.
            _seed()
            output = torch.cat([tensor.flatten() for tensor in self.call(0)])
            steps = []
            for batch in batches:
                _seed()
                steps.append(self.watch.time(partial(self.call, batch))[1] / self.call.calls)
            self.steps.append(steps)
            self.times.append((statistics.geometric_mean if isinstance(self.call, Sweep) else statistics.fmean)(steps))
            self.tally.add(contents_of(output))

    def over(self, other: "_Paired") -> tuple[float, float]:
        return _ratio(self.times, other.times)


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The median of the rounds' ratios, and its standard error were they normal with these quartiles."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    return median, 0.93 * (high - low) / math.sqrt(len(ratios))


def measure_program(program: Program, settings: Settings, watch: Stopwatch) -> dict[str, Measurement]:
    return _measure(program, settings, watch)[0]


def measure_sweep(sweep: Sweep, settings: Settings, watch: Stopwatch) -> tuple[dict[str, Measurement], Parts]:
    """The geometric means, and each size's own times."""
    means, ran = _measure(sweep, settings, watch)
    parts: Parts = {}
    for at, label in enumerate(sweep.labels):
        times = {name: [turn[at] for turn in contender.steps] for name, contender in ran.items()}
        parts[label] = {name: Measurement(name, ms=statistics.median(each)) for name, each in times.items()}
        for name, part in parts[label].items() if baseline(means) in ran else ():
            part.ratio, part.ratio_error = _ratio(times[name], times[baseline(means)])
    return means, parts


def _measure(
    program: Program, settings: Settings, watch: Stopwatch
) -> tuple[dict[str, Measurement], dict[str, _Paired]]:
    """And the variants that ran to the end."""
    stock = for_one_variant(program)  # The thread of the backward pass changes no compiled code.
    contenders = {
        name: _Paired(name, stock if name in ("default", "calling_thread") else for_one_variant(program), watch)
        for name in settings.variants
    }

    def working() -> dict[str, _Paired]:
        return {name: each for name, each in contenders.items() if each.result.status == "ok"}

    for prepare in (_Paired.see_every_batch, _Paired.measure_memory):
        for contender in working().values():
            prepare(contender)
    cycle = itertools.cycle(range(1, len(program.batches)))
    deadline = time.perf_counter() + BUDGETS * settings.budget * len(contenders)
    for done in itertools.count(1):
        batches = list(
            range(len(program.batches)) if isinstance(program, Sweep) else itertools.islice(cycle, STEPS_IN_A_TURN)
        )
        # Back and forth, so that a drift in the machine's speed favours none.
        for contender in list(working().values())[:: 1 if done % 2 else -1]:
            contender.take_turn(batches)
        if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        if done >= ENOUGH_ROUNDS and all(
            b.over(a)[1] <= STEADY for a, b in itertools.combinations(working().values(), 2)
        ):
            break

    results, ran = {name: each.finish() for name, each in contenders.items()}, working()
    for name, contender in ran.items():
        results[name].timed_runs = sum(map(len, contender.steps)) * program.calls
        if (base := baseline(results)) in ran:
            results[name].ratio, results[name].ratio_error = contender.over(ran[base])
            results[name].gap_to_default = gap(contender.tally.first, ran[base].tally.first)
        if "calling_thread" in ran:
            results[name].ratio_to_calling_thread = contender.over(ran["calling_thread"])[0]
    return results, ran
