"""Repeats every kernel on odd shapes while other streams are busy: python -m tests.endurance.stress [NAME ...]

Prints CSV. With no GPU it is a dry run in Triton's interpreter. Exits with 1 if a call varies, and with 2 if a call
fails or the run proves nothing.
"""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from samebits.ops._core.calls import forward
from samebits.ops._core.draws import Draw
from samebits.ops._core.kernels.launch import Kernel
from samebits.tools.probe.busy import busy_streams
from tests.harness import digest, kernels_on_cpu, overridden
from tests.interpreter import keep_comparisons_boolean
from tests.samples import ANY_SHAPE, NOT_ON_A_CPU, SMALL, Sizes, kernel_names, label, output

# Calls between looks at their outputs. A wait after each would leave the GPU to the busy streams for most of the time.
BURST = 50


def all_calls(shapes, device):
    """By name, functions that draw a call's inputs."""

    def small(sample):
        return sample(Draw(sample.name, device))

    def shaped(name, seed):
        sizes = Sizes(seed, any_width=True, odd=True, scale=0.3 if device == "cpu" else 1)
        return sizes.build(ANY_SHAPE[name], Draw(f"{name} #{seed}", device))

    odd = {f"{name} #{seed}": partial(shaped, name, seed) for name in ANY_SHAPE for seed in range(shapes)}
    return {label(sample): partial(small, sample) for sample in SMALL} | odd


def level_of(name):
    return "batches" if name.startswith("batches ") else "runs"


def bytes_of(x):
    return x.detach().resolve_conj().contiguous().flatten().view(torch.uint8)


def repeat(call, repeats):
    """The number of distinct outputs, and the seconds of the first call, which compiles."""
    start = time.perf_counter()
    first = output(call)
    outputs, seconds = {digest(first)}, time.perf_counter() - start
    for done in range(1, repeats, BURST):
        burst = [output(call) for _ in range(min(BURST, repeats - done))]
        differ = (torch.stack([bytes_of(x) for x in burst]) != bytes_of(first)).any(1).tolist()
        outputs.update(digest(x) for x, differs in zip(burst, differ, strict=True) if differs)
    return len(outputs), seconds


def colliding(device):
    draw = Draw("control", device)
    return forward(torch.index_add, draw.values(5, 8), 0, draw.index(100_001, size=5), draw.values(100_001, 8))


def run(names, shapes, device, repeats, busy):
    """Prints a line for each call. Returns the exit statuses that they earn, and the kernels that they reached."""
    statuses, reached, launch, calls = set(), set(), Kernel.__call__, all_calls(shapes, device)

    def noting(kernel, *args):
        reached.add(kernel)
        return launch(kernel, *args)

    with ExitStack() as stack:
        if busy:
            stack.enter_context(busy_streams())
            if repeat(colliding(device), 50)[0] == 1:
                print("PyTorch's own index_add did not vary here, so one output proves nothing.", file=sys.stderr)
                statuses.add(2)
        if device == "cpu":
            keep_comparisons_boolean()
            stack.enter_context(kernels_on_cpu())
        stack.enter_context(mock.patch.object(Kernel, "__call__", noting))
        for name in names:
            try:
                with overridden(across=level_of(name)):
                    outputs, first = repeat(calls[name](), repeats)
            except Exception as error:
                print(f"{name} failed: {error!r}", file=sys.stderr)
                statuses.add(2)
                continue
            print(f'"{name}",{repeats},{outputs},{first:.2f}', flush=True)
            statuses |= {1} if outputs > 1 else set()
    return statuses, {name for kernel, name in kernel_names().items() if kernel in reached}


def share_out(names, workers, job, whole):
    print("call,repeats,outputs,first_call_seconds", flush=True)
    if workers == 1:
        results = [job(names)]
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(job, [names[worker::workers] for worker in range(workers)]))
    statuses, reached = (set().union(*column) for column in zip(*results, strict=True))
    print(f"{len(names)} calls reached {len(reached)} of {len(kernel_names())} kernels.", file=sys.stderr)
    if whole and (missed := set(kernel_names().values()) - reached):
        print(f"Not reached: {', '.join(sorted(missed))}.", file=sys.stderr)
        statuses |= {2} if missed - NOT_ON_A_CPU else set()
    return min(statuses, default=0)


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is out of range; give 1 or more")
    return int(text)


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only the call of this name, or else those whose names hold it")
    parser.add_argument("--shapes", type=count, default=2, help="odd shapes for each call that takes any")
    parser.add_argument("--workers", type=count, default=1, help="processes to share the calls between")
    return parser


def choose(parser, options):
    calls, chosen = all_calls(options.shapes, "cpu"), set()
    for word in options.names or [""]:
        found = {word} if word in calls else {name for name in calls if word in name}
        if not found:
            parser.error(f"no call's name holds {word!r}; a name is an op's and then one of its samples'")
        chosen |= found
    return [name for name in calls if name in chosen]


def main(arguments=None):
    parser = parser_for(__doc__)
    parser.add_argument("--repeats", type=count, help="1,000 on a GPU, and 2 without")
    parser.add_argument("--idle", action="store_true", help="leave the other streams idle")
    options = parser.parse_args(arguments)
    on_gpu = torch.cuda.is_available()
    repeats, busy = options.repeats or (1000 if on_gpu else 2), on_gpu and not options.idle
    job = partial(run, shapes=options.shapes, device="cuda" if on_gpu else "cpu", repeats=repeats, busy=busy)
    return share_out(choose(parser, options), options.workers, job, not options.names)


if __name__ == "__main__":
    sys.exit(main())
