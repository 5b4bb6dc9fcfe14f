"""C kernels: their arguments, conversions and threads, on each instruction set."""

import multiprocessing
from fractions import Fraction
from unittest import mock

import pytest
import torch

from samebits.errors import SamebitsWarning
from samebits.ops._core import backend
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.sizes import float_bits
from tests.harness import assert_same_bits, instruction_sets, using_instructions

each_instruction_set = pytest.mark.parametrize("instructions", instruction_sets())


def any_bits(count, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)


def hard_multiply_adds():
    """Random bits, cancellations, and sums that float64 rounds to halfway between two float32 values."""
    a, b, c = (any_bits(3000, torch.float32, seed) for seed in range(3))
    c[:1000] = -(a * b)[:1000]
    a[1000:1500], b[1000:1500] = 1 + 2.0**-23, (1 - 2.0**-23) * 2.0**-24
    c[1000:1500] = (1 + torch.arange(500) * 2.0**-23) * (-1) ** (torch.arange(500) // 2)
    special = torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 1e-45, -1.0, 3e38, torch.inf, torch.nan])] * 3)
    return torch.cat([torch.stack([a, b, c]), special.T], 1)


def test_the_references_multiply_add_rounds_once():
    a, b, c = hard_multiply_adds()[:, :1500]
    result = multiply_add(a, b, c)
    assert (result != (a.double() * b + c).float())[1000:].any()
    neighbours = (result.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))
    rows = torch.stack([a, b, c, result, *neighbours], 1)
    for x, y, z, found, below, above in (map(Fraction, row) for row in rows[rows.isfinite().all(1)].tolist()):
        assert (below + found) / 2 <= x * y + z <= (found + above) / 2


@each_instruction_set
def test_multiply_add_has_the_references_bits(instructions):
    a, b, c = hard_multiply_adds()
    with using_instructions(instructions):
        CpuKernel(__file__, "apply", ["KIND"])(1, out := c.clone(), a, b, len(a), 0, "fma")
    assert_same_bits(out, multiply_add(a, b, c))


@each_instruction_set
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.float64, torch.float16)],
    ids=str,
)
def test_conversions_are_pytorchs(instructions, wide, narrow):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow).float()
    halfway = every[1:] / 2 + every[:-1] / 2
    near = [halfway.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    x = torch.cat([every, halfway, *near, torch.tensor([65519.0, 65520.0]), any_bits(1000, torch.float32)]).to(wide)
    out, stored = x.new_empty(3, len(x)), torch.ones(len(x) + 1, dtype=narrow)
    with using_instructions(instructions):
        CpuKernel(__file__, "conversions")(1, out, stored, x, len(x))
    assert_same_bits(stored[:-1], x.to(narrow))
    assert_same_bits(out, x.to(narrow).to(wide).expand(3, -1))
    assert stored[-1] == 1


def test_a_missing_tensor_and_a_float_among_the_sizes():
    kernel, x = CpuKernel(__file__, "apply", ["KIND"]), torch.arange(35.0, dtype=torch.float64).view(5, 7)
    for rows in (0, 1, 5):
        kernel(rows, out := torch.ones_like(x), x, None, 7, float_bits(0.1), "fma")
        assert_same_bits(out, torch.cat([x[:rows] * 0.1 + 1, torch.ones_like(x[rows:])]))


def test_programs_share_pytorchs_threads_and_a_forked_child_does_without():
    kernel, before = CpuKernel(__file__, "threads"), torch.get_num_threads()

    def threads_used():
        kernel(32, out := torch.zeros(32, dtype=torch.int64))
        return len({*out.tolist()} - {0})

    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert threads_used() == count
        child = multiprocessing.get_context("fork").Process(target=lambda: exit(10 + threads_used()), daemon=True)
        child.start()
        child.join(20)
        assert child.exitcode == 11
    finally:
        torch.set_num_threads(before)


def test_the_reference_serves_where_nothing_can_be_built(monkeypatch):
    def reference(x):
        return x.clone()

    @backend.cpu_kernel_for(reference)
    def copy(x):
        kernel(1, out := torch.empty_like(x), x, None, len(x), 0, "copy")
        return out

    monkeypatch.setenv("CC", "no-such-compiler")
    kernel, x = CpuKernel(__file__, "apply", ["KIND"]), torch.arange(5.0)
    with mock.patch.object(backend, "_build_faults", []), pytest.warns(SamebitsWarning, match="no-such-comp") as said:
        for _ in range(2):
            assert_same_bits(backend.pick(reference, x)(x), x)
    assert len(said) == 1
