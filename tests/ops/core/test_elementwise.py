"""One formula gives the same bits in plain torch, C and Triton, with PyTorch's shapes, dtypes and strides."""

import random
from contextlib import ExitStack, contextmanager

import pytest
import torch

from samebits.ops._core.cpu import elementwise as in_c
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.elementary import terms
from samebits.ops._core.elementary.terms import where
from samebits.ops._core.elementwise import apply, serve
from tests.harness import assert_same_bits, instruction_sets, kernels_on_cpu, references_on_cpu, using_instructions
from tests.ops.conftest import INTERPRETED

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter


def difference(a, b):
    return a - b


def every_step(a, b, c):
    whole = where(a <= b, a.bits() >> 3, ~b.bits() * 5).to_real()
    chosen = where(~(a >= c) & b.differs(0) | terms.signbit(c), terms.maximum(a, b), terms.minimum(-a, c))
    return terms.sqrt(abs(a)) / b, terms.multiply_add(chosen, b, terms.floor(c)), whole + terms.trunc(a * 99)


@contextmanager
def by(way):
    with ExitStack() as stack:
        if way == "reference":
            stack.enter_context(references_on_cpu())
        elif way == "Triton":
            from tests.interpreter import fused_multiply_adds

            stack.enter_context(kernels_on_cpu())
            stack.enter_context(fused_multiply_adds())
        elif way in instruction_sets():
            stack.enter_context(using_instructions(way))
            for cached in (in_c._built, in_c._kernel):
                cached.cache_clear()
                stack.callback(cached.cache_clear)
        yield "cuda" if way == "cuda" else "cpu"


WAYS = ["C", pytest.param("Triton", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
OTHER_SETS = [pytest.param(name, marks=pytest.mark.thorough) for name in instruction_sets()[:-1]]


def laid_out(chance, draw, shape, dtype, broadcast=True):
    """With its dimensions in any order, and gaps in some."""
    if broadcast:
        shape = [1 if chance.random() < 0.25 else size for size in shape][chance.choice([0, 0, 0, 1, 9]) :]
    order = sorted(range(len(shape)), key=lambda dim: dim + chance.choice([0, 0, 0, 2.5]))
    steps = [chance.choice([1, 1, 1, 1, 2]) for _ in shape]
    x = draw.values(*(shape[dim] * steps[dim] for dim in order), dtype=dtype, special=99)
    x = x.permute([order.index(dim) for dim in range(len(shape))])
    return x[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("way", ["reference", *WAYS, *OTHER_SETS])
def test_any_layout_and_dtypes(way):
    chance = random.Random(0)
    with by(way) as device:
        for _ in range(20 if way in ("Triton", "cuda") else 100):
            draw, shape = Draw("layouts", device), chance.choices([1, 2, 3, 4, 8], k=chance.randrange(6))
            shape = chance.choice([shape, shape, shape, [3, 1040], [0, 3]])
            a = laid_out(chance, draw, shape, chance.choice([F32, F32, F64, BF16, F16]))
            others = [F32, F64, BF16, F16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
            b = laid_out(chance, draw, shape, chance.choice(others))
            stock, found = a - b, apply(difference, a, b)
            real = F64 if stock.dtype == F64 else F32
            assert_same_bits(found, (a.to(real) - b.to(real)).to(stock.dtype))
            if a.dtype == b.dtype and found.numel():
                assert all(
                    x == y or n == 1 for x, y, n in zip(found.stride(), stock.stride(), found.shape, strict=True)
                )
            out = laid_out(chance, draw, found.shape, found.dtype, broadcast=False)
            assert_same_bits(serve(difference, a, b, out=out)[0], found)
            assert_same_bits(serve(difference, out, 0.1, out=out)[0], (found.to(real) - 0.1).to(found.dtype))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("way", [*WAYS, *OTHER_SETS])
def test_every_step(way, dtype):
    draw = Draw("steps")
    operands = [draw.values(3, 700, dtype=dtype, special=60) for _ in range(2)]
    operands.append(draw.values(700, dtype=torch.bool) if dtype == F32 else draw.values(700, dtype=dtype) * 9)
    with by("reference"):
        expected = apply(every_step, *operands, dtype=(dtype, BF16, F32))
    with by(way) as device:
        found = apply(every_step, *(x.to(device) for x in operands), dtype=(dtype, BF16, F32))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours, theirs)


def test_many_programs_on_threads():
    a, b = Draw("threads").values(7, 33, 501), Draw("row").values(33, 1, dtype=BF16)
    assert_same_bits(apply(difference, a, b), a - b)


def test_an_output_that_overlaps_an_operand_gets_what_was_read_first():
    x = Draw("overlap").values(4, 2000)
    expected = x[:, 1:] - x[:, :-1]
    assert_same_bits(serve(difference, x[:, 1:], x[:, :-1], out=x[:, 1:])[0], expected)


def test_what_pytorch_refuses_is_passed_on():
    x = torch.ones(6)
    assert serve(difference, x, torch.ones(5)) is None
    assert serve(difference, x, 1j) is None
    assert serve(difference, x, torch.ones(2, 6), out=x) is None
    assert serve(difference, x[1:], 1, out=x[:-1]) is None
    assert serve(difference, x, 1, out=x.long()) is None
    assert serve(difference, x, 1, out=torch.ones(1).expand(6)) is None
    assert x.equal(torch.ones(6))


@pytest.mark.gpu
def test_a_cpu_scalar_beside_a_gpu_tensor():
    x, scalar = Draw("scalar").values(99), torch.tensor(0.1, dtype=F64)
    assert_same_bits(apply(difference, scalar, x.cuda()), apply(difference, scalar, x))
