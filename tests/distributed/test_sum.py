"""The local sum: the reference against rational arithmetic, and the kernels against the reference."""

import os
import shutil
from unittest import mock

import pytest
import torch

from samebits.ops._core.cpu import columns as on_cpu
from samebits.ops._core.reference import columns
from samebits.ops._core.reference import columns as reference
from samebits.ops._core.reference.exact import MOST_TERMS, exact_sum
from samebits.tools.probe.survey.rows import threads
from tests.distributed.values import FLOATS, hard_columns, rational_sum, same_bytes

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def summed(backend, rows, divisor=1):
    out = torch.full_like(rows[0], 7)
    backend.column_sum(out, rows, divisor)
    return out


@each_float
@pytest.mark.parametrize("terms", [1, 2, 3, 4, 7, 33])
def test_the_reference_rounds_the_exact_result_once(dtype, terms):
    for divisor in {1, terms, terms + 2, MOST_TERMS}:
        rows = hard_columns(dtype, terms, each=min(120 // terms + 2, 24), seed=divisor)
        expected = rational_sum(rows, divisor)
        assert same_bytes(exact_sum(rows, divisor), expected)
        assert same_bytes(summed(reference, rows, divisor), expected)
        # Blocks that hold one kind of column take the shortcuts that a mixed one can't.
        with mock.patch.object(columns, "_BLOCK", 6 * terms):
            assert same_bytes(summed(reference, rows, divisor), expected)


def compiled():
    if shutil.which(os.environ.get("CC", "cc").split()[0]) is None:
        pytest.skip("needs a C compiler")
    return on_cpu


def use_compiler(monkeypatch, name):
    monkeypatch.setenv("CC", name)
    monkeypatch.setattr(on_cpu._add_columns, "_loaded", {})


@each_float
def test_the_c_kernel_has_the_references_bits(dtype):
    backend = compiled()
    with mock.patch.object(columns, "column_sum", side_effect=AssertionError("the kernel must run")):
        for terms in (2, 3, 4, 33)[dtype != torch.float32 :]:
            rows = hard_columns(dtype, terms, each=50)[:, 1:]
            for divisor in (1, terms, MOST_TERMS):
                assert same_bytes(summed(backend, rows, divisor), exact_sum(rows, divisor))
        if dtype.itemsize == 2:
            # Every value, and many a result that lies halfway between two.
            every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
            rows = torch.stack([every, every.roll(1), torch.zeros_like(every)])
            assert same_bytes(summed(backend, rows, 2), exact_sum(rows, 2))
        rows = torch.randn(3, 999, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(dtype)
        rows[:, ::3] = 0
        with mock.patch.object(columns, "settle", side_effect=AssertionError("ordinary values need one pass")):
            assert same_bytes(summed(backend, rows, 3), exact_sum(rows, 3))


@each_float
@pytest.mark.parametrize("in_c", [False, True])
def test_a_sum_may_replace_its_first_term(dtype, in_c, monkeypatch):
    compiled() if in_c else use_compiler(monkeypatch, "no-such-compiler")
    for terms in (1, 2, 3):
        rows = hard_columns(dtype, terms, each=50)
        for divisor in (1, terms):
            out, others = rows[0].clone(), torch.cat([torch.full_like(rows[:1], 7), rows[1:]])
            on_cpu.column_sum(out, others, divisor, first=out)
            assert same_bytes(out, exact_sum(rows, divisor))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_the_sum_needs_no_compiler(monkeypatch, compiler):
    use_compiler(monkeypatch, compiler)
    rows = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(reference, "column_sum", wraps=reference.column_sum) as slow_path:
        assert same_bytes(summed(on_cpu, rows), exact_sum(rows, 1))
    assert slow_path.called


def test_threads_share_the_columns():
    rows = hard_columns(torch.float32, 3, each=50)
    times = 100_000 // rows.size(1)
    with threads(3):
        assert same_bytes(summed(compiled(), rows.repeat(1, times)), exact_sum(rows, 1).repeat(times))


@each_float
@pytest.mark.parametrize("in_c", [False, True])
def test_shortcuts_hold_at_every_spread_of_exponents(dtype, in_c):
    backend = compiled() if in_c else reference
    generator = torch.Generator().manual_seed(0)
    for terms in (3, 8):
        values = 2 - torch.rand(terms, 120, 40, generator=generator, dtype=torch.float64) ** 8
        values[0] *= 2.0 ** -torch.arange(120.0)[:, None]
        values[1, :, ::2] = -values[2:, :, ::2].to(dtype).double().sum(0)
        rows = values.to(dtype).flatten(1)
        for divisor in (1, terms):
            assert same_bytes(summed(backend, rows, divisor), exact_sum(rows, divisor))


@each_float
def test_order_changes_a_plain_sum_and_not_ours(dtype):
    rows = torch.randn(5, 2001, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(dtype)
    assert not same_bytes(sum(rows), sum(rows.flip(0)))
    with mock.patch.object(columns, "exact_sum", side_effect=AssertionError("ordinary values need no integers")):
        assert same_bytes(summed(reference, rows, 5), summed(reference, rows.flip(0), 5))
    torch.testing.assert_close(summed(reference, rows, 5), rows.double().mean(0).to(dtype))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs this kernel instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
@each_float
def test_the_kernel_interpreted(dtype):
    kernels = pytest.importorskip("samebits.ops._core.kernels.columns", exc_type=ImportError)
    hard = hard_columns(dtype, 3, each=10)
    # Float64 takes 70 digits for its whole range, so that it gets one launch of this kind.
    for divisor in (3,) if dtype == torch.float64 else (1, 3):
        assert same_bytes(summed(kernels, hard, divisor), exact_sum(hard, divisor))
    ordinary = torch.randn(5, 1040 if dtype != torch.float64 else 40, generator=torch.Generator().manual_seed(0))
    ordinary[:, :4] = torch.tensor([-0.0, 0.0, torch.inf, torch.nan])
    ordinary[0, 4] = 1e-30
    for rows, divisor in ((ordinary.to(dtype), 5), (ordinary.to(dtype)[:, :33], 1)):
        assert same_bytes(summed(kernels, rows, divisor), exact_sum(rows, divisor))


@pytest.mark.gpu
@each_float
@pytest.mark.parametrize("terms", [1, 2, 3, 8, 64, 1024])
def test_the_kernel_on_a_gpu(dtype, terms):
    from samebits.ops._core.kernels import columns as kernels

    # Each kind of column fills blocks of its own.
    rows = hard_columns(dtype, terms, each=2048 if terms <= 64 else 32)
    for view in (lambda x: x, lambda x: x[:, 1:-2]):
        for divisor in {1, terms, 7}:
            expected = summed(reference, view(rows), divisor)
            for backend in (kernels, kernels, reference):
                assert same_bytes(summed(backend, view(rows.cuda()), divisor), expected)


@pytest.mark.gpu
def test_the_kernel_repeats_in_any_order_of_rows():
    from samebits.ops._core.kernels import columns as kernels

    rows = torch.randn(8, 1_000_003, generator=torch.Generator().manual_seed(0))
    expected, rows, stock = summed(reference, rows), rows.cuda(), set()
    for _ in range(50):
        shuffled = rows[torch.randperm(8)]
        assert same_bytes(summed(kernels, shuffled), expected)
        stock.add(shuffled.sum(0).cpu().numpy().tobytes())
    assert len(stock) > 1
