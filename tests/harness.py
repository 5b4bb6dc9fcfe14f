"""Ways to run a call through the override table, and to compare the bits that come out."""

import gc
import hashlib
import inspect
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import samebits
from samebits.ops._core import backend
from samebits.runtime import level, usage
from samebits.values.contents import contents_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def counting():
    """Yields a Counter that holds, on exit, the kernels that ran."""
    before, ran = usage.ran(), Counter()
    yield ran
    ran.update(usage.ran() - before)


@contextmanager
def overridden(**options):
    """The mode, with CPU calls sent through the whole table too."""
    with mock.patch.object(level, "all_on_cpu", True), samebits.reproducible(**options), counting() as ran:
        yield ran


@contextmanager
def quickly(seconds=2):
    """Bounds this thread's CPU time. The collector is off, since its time follows from what other tests left."""
    gc.disable()
    start = time.thread_time()
    try:
        yield
    finally:
        gc.enable()
    assert time.thread_time() - start < seconds


def in_a_fresh_process(test):
    """For a test of state that an earlier one may have changed for good, as setting cuDNN's TF32 switches does."""

    def run():
        call = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]].test()"
        command = [sys.executable, "-c", call, inspect.getfile(test), test.__name__]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    run.test = test
    return run


def kernels_on_cpu():
    from tests.interpreter import hurry

    hurry()
    return mock.patch.object(backend, "has_kernels", lambda tensor: True)


def references_on_cpu():
    """The slow path, which serves where there is no compiler."""
    return mock.patch.object(backend, "has_cpu_kernels", lambda tensor: False)


def instruction_sets():
    """Those that this CPU can run, by PyTorch's names."""
    best, known = torch.backends.cpu.get_cpu_capability(), ["DEFAULT", "AVX2", "AVX512"]
    return known[: known.index(best) + 1] if best in known else [best]


def using_instructions(name):
    """For the variants that a `CpuKernel` has not loaded yet."""
    return mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: name)


def canonical(x):
    """Bytes, with every NaN made the same one."""
    x = x.detach().cpu().resolve_conj().contiguous()
    if x.is_complex():
        x = torch.view_as_real(x)
    if x.is_floating_point():
        x = x.masked_fill(x.isnan(), torch.nan)
    return x.flatten().contiguous().view(torch.uint8) if x.numel() else torch.empty(0, dtype=torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = (canonical(actual) != canonical(expected)).view(actual.numel(), actual.element_size()).any(1).nonzero()
    at = wrong[:5, 0]
    assert not len(wrong), (
        f"{len(wrong)} of {actual.numel()} differ; at {at.tolist()}: "
        f"{actual.cpu().flatten()[at].tolist()} for {expected.cpu().flatten()[at].tolist()}"
    )


def digest(x):
    return hashlib.sha256(canonical(x).numpy().tobytes()).hexdigest()[:16]


def same_bytes(a, b):
    """Whether two tensors, sparse ones too, or nests of them agree byte for byte. Strides and devices may differ."""
    first, second = contents_of(a), contents_of(b)
    (first | second).require_comparable()
    return not first.differences(second)
