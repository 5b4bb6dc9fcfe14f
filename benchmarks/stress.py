"""Every kernel on odd shapes, many times over, while other streams are busy: python benchmarks/stress.py [NAME ...]

With --sanitize each call runs under compute-sanitizer instead. With no GPU it is a dry run in Triton's interpreter.
Exits with 1 if a call varies or a sanitizer objects, and with 2 if a call fails or the run proves nothing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from samebits.check.busy import busy_streams
from samebits.kernels.launch import Kernel
from tests.cases import CASES, Draw
from tests.harness import digest, kernels_on_cpu, overridden
from tests.shapes import CALLS, NOT_ON_A_CPU, Sizes, kernel_names

TOOLS = ("memcheck", "racecheck", "initcheck")
# Triton makes a call's first launch, we make the second, and the third is replayed.
FEWEST_ON_A_GPU = 3


class Drawn:
    """A `Draw` that copies its first inputs from then on, since making them takes far longer than the kernels."""

    wide = False

    def __init__(self, name, device):
        self.device, self.draw, self.inputs, self.at = device, Draw(name, device), [], 0

    def again(self):
        self.at = 0
        return self

    def _next(self, kind, *args, **options):
        if self.at == len(self.inputs):
            self.inputs.append(getattr(self.draw, kind)(*args, **options))
        self.at += 1
        return self.inputs[self.at - 1].clone()

    def __getattr__(self, kind):
        return partial(self._next, kind)


def all_calls(shapes, scale):
    def shaped(call, seed, draw):
        return call(draw, Sizes(seed, any_width=True, odd=True, scale=scale))

    odd = {f"{name} #{seed}": partial(shaped, call, seed) for name, call in CALLS.items() for seed in range(shapes)}
    return {case.name: case.call for case in CASES} | odd


def repeat(name, call, device, repeats):
    """The number of distinct outputs, and the seconds of the first call, which compiles."""
    draw, start = Drawn(name, device), time.perf_counter()
    outputs = {digest(call(draw))}
    first = time.perf_counter() - start
    outputs.update(digest(call(draw.again())) for _ in range(repeats - 1))
    return len(outputs), first


def colliding(draw):
    return draw.values(5, 8).index_add_(0, draw.index(100_001, size=5), draw.values(100_001, 8))


def run(calls, device, repeats, busy, whole):
    status, reached, launch = 0, set(), Kernel.__call__

    def noting(kernel, *args):
        reached.add(kernel)
        return launch(kernel, *args)

    with ExitStack() as stack:
        if busy:
            stack.enter_context(busy_streams())
            if repeat("control", colliding, device, 50)[0] == 1:
                print("PyTorch's own index_add did not vary here, so one output proves nothing.", file=sys.stderr)
                status = 2
        if device == "cpu":
            stack.enter_context(kernels_on_cpu())
        stack.enter_context(overridden())
        stack.enter_context(mock.patch.object(Kernel, "__call__", noting))
        print("call,repeats,outputs,first_call_seconds")
        for name, call in calls.items():
            try:
                outputs, first = repeat(name, call, device, repeats)
            except Exception as error:
                print(f"{name} failed: {error!r}", file=sys.stderr)
                status = status or 2
                continue
            print(f'"{name}",{repeats},{outputs},{first:.2f}', flush=True)
            status = 1 if outputs > 1 else status
    missed = {name for kernel, name in kernel_names().items() if kernel not in reached}
    print(f"{len(calls)} calls reached {len(reached)} of {len(kernel_names())} kernels.", file=sys.stderr)
    if whole and missed:
        print(f"Not reached: {', '.join(sorted(missed))}.", file=sys.stderr)
        status = status or 2 * bool(missed - NOT_ON_A_CPU)
    return status


def sanitize(program, tools, arguments):
    # PyTorch's allocator would hide overruns inside its large blocks, and hand out memory that was written before.
    environ = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    script = [sys.executable, __file__, "--idle", "--repeats", str(FEWEST_ON_A_GPU), *arguments]
    statuses = {}
    for tool in tools:
        statuses[tool] = subprocess.call([program, "--tool", tool, "--error-exitcode", "1", *script], env=environ)
        print(f"{tool} ended with status {statuses[tool]}.", file=sys.stderr)
    return 1 if 1 in statuses.values() else 2 * any(statuses.values())


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; give 1 or more")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the calls whose names hold one of these")
    parser.add_argument("--repeats", type=positive, help="1,000 on a GPU, and 2 without")
    parser.add_argument("--shapes", type=positive, default=2, help="odd shapes for each call that takes any")
    parser.add_argument("--idle", action="store_true", help="leave the other streams idle")
    parser.add_argument("--sanitize", nargs="*", choices=TOOLS, help="by default all three")
    options = parser.parse_args(arguments)
    on_gpu = torch.cuda.is_available()
    calls = all_calls(options.shapes, 1 if on_gpu else 0.3)
    for word in options.names:
        if not any(word in name for name in calls):
            parser.error(f"no call's name holds {word!r}; see tests/cases and tests/shapes.py")
    if options.sanitize is not None:
        toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if program is None:
            parser.error(f"compute-sanitizer is neither on PATH nor in {toolkit}; it comes with the CUDA toolkit")
        return sanitize(program, options.sanitize or TOOLS, ["--shapes", str(options.shapes), *options.names])
    chosen = {name: call for name, call in calls.items() if any(word in name for word in options.names or [""])}
    repeats = options.repeats or (1000 if on_gpu else 2)
    return run(chosen, "cuda" if on_gpu else "cpu", repeats, on_gpu and not options.idle, not options.names)


if __name__ == "__main__":
    sys.exit(main())
