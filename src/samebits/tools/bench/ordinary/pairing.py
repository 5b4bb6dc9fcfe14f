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
from samebits.tools.bench.ordinary.program import Program
from samebits.tools.bench.results import Measurement, Settings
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
            total = 0.0
            for batch in batches:
                _seed()
                total += self.watch.time(partial(self.call, batch))[1]
            self.times.append(total / len(batches) / self.call.calls)
            self.tally.add(contents_of(output))

    def over(self, other: "_Paired") -> tuple[float, float]:
        """The median of the rounds' ratios, and its standard error were they normal with these quartiles."""
        ratios = [ours / theirs for ours, theirs in zip(self.times, other.times, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        return median, 0.93 * (high - low) / math.sqrt(len(ratios))


def measure_program(program: Program, settings: Settings, watch: Stopwatch) -> dict[str, Measurement]:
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
        batches = list(itertools.islice(cycle, STEPS_IN_A_TURN))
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
        results[name].timed_runs = len(contender.times) * STEPS_IN_A_TURN * program.calls
        if "default" in ran:
            results[name].ratio, results[name].ratio_error = contender.over(ran["default"])
            results[name].gap_to_default = gap(contender.tally.first, ran["default"].tally.first)
        if "calling_thread" in ran:
            results[name].ratio_to_calling_thread = contender.over(ran["calling_thread"])[0]
    return results
