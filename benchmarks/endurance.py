"""Memory over a long CPU run with step digests: python benchmarks/endurance.py [--steps N]

Exits with 1 if memory grows after the first fifth of the run, or if the trace lacks a step.
"""

import argparse
import gc
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samebits
from samebits.formats.trace.reading import Trace

READINGS = 10
# A leak of one object in each step passes the first limit in any run, and one of 30 bytes the second in a full one.
MOST_BLOCKS_PER_STEP = 0.5
MOST_MIB = 2


class Reading(NamedTuple):
    step: int
    seconds: float
    resident_mib: float
    # Python's own allocations, which show a leak long before the system's figure does.
    blocks: int


def training():
    """Takes a step for each item. Epochs are short and end in a short batch, since a leak may come with either."""
    data = TensorDataset(torch.randint(50, (78, 3)), torch.randint(4, (78,)))
    loader = DataLoader(data, batch_size=8, shuffle=True, generator=samebits.make_generator(0))
    model = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Dropout(0.1), nn.Linear(24, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    while True:
        for tokens, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), labels).backward()
            optimizer.step()
            yield


@contextmanager
def collecting_only_what_is_new():
    """Walking through all of torch's objects would take longer than a short run."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def measure(steps, trace, level="step", each_step=lambda: None):
    readings, began = [], time.process_time()
    with samebits.reproducible(0, threads=1), samebits.record(trace, level=level), collecting_only_what_is_new():
        for step, _ in zip(range(1, steps + 1), training(), strict=False):
            each_step()
            if step % (steps // READINGS) == 0:
                # It also empties Python's lists of spare objects.
                gc.collect()
                resident = psutil.Process().memory_info().rss / 2**20
                readings.append(Reading(step, time.process_time() - began, resident, sys.getallocatedblocks()))
    return readings


def is_flat(readings):
    warm, last = readings[1], readings[-1]
    few_blocks = last.blocks - warm.blocks <= MOST_BLOCKS_PER_STEP * (last.step - warm.step)
    return few_blocks and last.resident_mib - warm.resident_mib <= MOST_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--level", choices=["step", "op"], default="step")
    options = parser.parse_args()
    if options.steps < 100 * READINGS:
        parser.error(f"--steps is {options.steps}; give {100 * READINGS} or more")
    with tempfile.TemporaryDirectory() as folder:
        readings = measure(options.steps, folder, options.level)
        (stream,) = Trace(folder).streams
        size = stream.path.stat().st_size
    print(",".join(Reading._fields))
    for each in readings:
        print(f"{each.step},{each.seconds:.1f},{each.resident_mib:.1f},{each.blocks}")
    flat = is_flat(readings)
    print(f"Memory {'is flat' if flat else 'grows'}. The trace has {stream.steps:,} steps in {size / 1e6:.1f} MB.")
    return int(not flat or stream.steps != options.steps)


if __name__ == "__main__":
    sys.exit(main())
