"""Shapes that change with every step soon stop compiling kernels. SHAPES=1000 tries more of them."""

import os
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from samebits.ops._core.draws import Draw
from samebits.runtime import level
from tests.harness import kernels_on_cpu, overridden
from tests.samples import ANY_SHAPE, NOT_ON_A_CPU, Sizes, kernel_names, output

triton = pytest.importorskip("triton")
SHAPES = int(os.environ.get("SHAPES", "100"))
# Adaptive max pooling has the most, 30, from inputs smaller than its output.
MOST_VARIANTS = 32


@cache
def binder(kernel):
    """Triton's own account of what, in a launch's arguments, selects the compiled code."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    jit = kernel.jit if isinstance(kernel.jit, JITFunction) else JITFunction(kernel.jit.fn, **kernel.jit.kwargs)
    return create_function_from_signature(jit.signature, jit.params, make_backend(GPUTarget("cuda", 90, 32)))


@contextmanager
def variants(across="runs"):
    """Yields what each kernel would be compiled for. No kernel runs."""
    from samebits.ops._core.kernels.launch import Kernel

    found = defaultdict(set)

    def note(kernel, programs, warps, *args):
        found[kernel].add((warps, *binder(kernel)(*args)[1]))

    with (
        mock.patch.object(Kernel, "__call__", note),
        # What a kernel leaves unwritten may be used as an index.
        mock.patch("torch.Tensor.new_empty", lambda self, *size, **kind: self.new_zeros(*size, **kind)),
        mock.patch("torch.embedding_bag", mock.patch.object(level, "all_on_cpu", False)(torch.embedding_bag)),
        kernels_on_cpu(),
        overridden(across=across),
    ):
        yield found


class Zeros(Draw):
    """Values choose no kernel, and hashing them would take most of the time."""

    def values(self, *shape, dtype=torch.float32, **_):
        return torch.zeros(shape, dtype=dtype)

    def _words(self, shape):
        self.calls += 1
        return torch.randint(2**32, shape, generator=torch.Generator().manual_seed(self.calls))


def counts(name, shapes):
    with variants(ANY_SHAPE[name].across) as found:
        for seed in range(shapes):
            output(Sizes(seed).build(ANY_SHAPE[name], Zeros(name)))
    return {kernel_names()[kernel]: len(each) for kernel, each in found.items()}


def test_each_kernel_has_few_variants():
    found = {(name, kernel): count for name in ANY_SHAPE for kernel, count in counts(name, SHAPES).items()}
    assert {key: count for key, count in found.items() if count > MOST_VARIANTS} == {}
    assert {kernel for _, kernel in found} == set(kernel_names().values()) - NOT_ON_A_CPU


def test_a_length_that_is_a_constant_is_seen():
    with mock.patch("samebits.ops.statistics.kernels.median.block_for", lambda size, most: size):
        assert counts("median ties", SHAPES)["median._select"] > MOST_VARIANTS
