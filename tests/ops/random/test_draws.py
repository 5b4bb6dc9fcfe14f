"""The random ops' bits, forms and arguments."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, random_split

import samebits
from samebits.ops._core import backend
from samebits.ops.random import drawing
from samebits.ops.random.reference import philox, words
from samebits.ops.random.reference.philox import Key
from samebits.version import NUMERICS_VERSION
from tests.harness import assert_same_bits, counting, digest, kernels_on_cpu, references_on_cpu
from tests.ops.random.draws import DRAWS

pytestmark = pytest.mark.usefixtures("hardware")
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
each_draw = pytest.mark.parametrize("name", DRAWS)

# In float32 with the seed 0, by numerics_version.
DIGESTS = {
    1: {
        "uniform": "f5d0044e33b08e2b",
        "normal": "39dc6482de6def68",
        "normal of tensors": "3051b48440a27d0d",
        "exponential": "a72fd1c106c151fb",
        "log_normal": "bac928f0a02afe3f",
        "cauchy": "7b5670a279f6f3bd",
        "geometric": "5ce073fa2fd04dcf",
        "random": "cbd0a44cbd03ccf8",
        "randint": "78eb08c222819922",
        "randperm": "560bf71e0805121b",
        "bernoulli": "53e46e74540b7022",
        "bernoulli of a tensor": "79d6d8c41839c0b3",
        "multinomial": "afec9054821d7a13",
        "multinomial without replacement": "219acaa77d4ee1d3",
        "poisson": "efc910cb295f340c",
        "binomial": "f566d2ab7b7418de",
        "gamma": "ac100ca746e7d6a5",
        "dirichlet": "853f097f79288cdc",
        "rrelu": "9a4e5c255c098189",
        "dropout": "5f7ca43e874e1555",
        "channel dropout": "2c89d6c2bcffd5ed",
        "alpha dropout": "49c77909af7372a0",
        "trunc_normal": "606f1c11c6abb534",
        "trunc_normal of a tail": "2e7e846a6c1b994d",
        "trunc_normal of a sliver": "2891dd4677412b9a",
    }
}


def seeded(call, *args, seed=0):
    torch.manual_seed(seed)
    return call(*args)


@pytest.mark.parametrize(
    ("key", "group", "expected"),
    [
        (Key(0, 0), 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (Key(-1, -1), -1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            Key(0x299F31D0A4093822, 0x0370734413198A2E),
            0x85A308D3243F6A88 - 2**64,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_random123s_known_answers(key, group, expected):
    assert philox.four_words(key, torch.tensor(group)).tolist() == [int(word, 16) for word in expected.split()]


def test_kernels_give_the_words_past_32_bits_of_counter_and_key():
    key, first = Key(-(2**62) - 5, 2**40 + 3), 2**34 - 520
    expected = philox.words(key, first + torch.arange(1044) + torch.tensor([[0], [words.LIST_LENGTH]]))
    in_c, in_triton = torch.empty(2, 2, 1044, dtype=torch.int32)
    backend.pick(words.fill, in_c)(in_c, key, first)
    assert torch.equal(in_c.long() % 2**32, expected)
    pytest.importorskip("triton")
    if not torch.cuda.device_count():
        with kernels_on_cpu():
            backend.pick(words.fill, in_c)(in_triton, key, first)
        assert torch.equal(in_triton, in_c)


@each_draw
def test_a_draw_keeps_its_bits_and_follows_the_seed(name):
    with counting() as ran:
        drawn = seeded(DRAWS[name], "cpu", torch.float32)
    assert ran["random/philox"] + ran["dropout/philox"]
    assert digest(drawn) == DIGESTS[NUMERICS_VERSION][name], "bits changed: raise NUMERICS_VERSION"
    assert not torch.equal(drawn, DRAWS[name]("cpu", torch.float32))
    assert not torch.equal(drawn, seeded(DRAWS[name], "cpu", torch.float32, seed=2**32))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_draw
def test_the_reference_and_both_kernels_agree(name, dtype):
    from tests.interpreter import fused_multiply_adds

    with references_on_cpu():
        expected = seeded(DRAWS[name], "cpu", dtype)
    assert_same_bits(seeded(DRAWS[name], "cpu", dtype), expected)
    if not torch.cuda.device_count():
        with kernels_on_cpu(), fused_multiply_adds():
            assert_same_bits(seeded(DRAWS[name], "cpu", dtype), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_draw
def test_a_gpu_draws_what_the_cpu_does(name, dtype):
    assert_same_bits(seeded(DRAWS[name], "cuda", dtype), seeded(DRAWS[name], "cpu", dtype))


@pytest.mark.parametrize("method", ["uniform_", "normal_", "random_", "bernoulli_"])
def test_a_fill_depends_on_no_stride_and_writes_nothing_else(method):
    expected = seeded(getattr(torch.empty(6, 5), method))
    around = torch.full((5, 12), -9.0)
    assert torch.equal(seeded(getattr(around.T[1::2], method)), expected)
    assert (around.T[::2] == -9).all()


def test_a_large_tensor_is_filled_in_parts_with_the_same_bits(monkeypatch):
    expected = seeded(torch.randn, 1001)
    monkeypatch.setattr(drawing, "_AT_ONCE", 256)
    assert torch.equal(seeded(torch.randn, 1001), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda **out: torch.randn(3, 4, **out),
        lambda **out: torch.rand(3, 4, dtype=torch.complex64, **out),
        lambda **out: torch.randint(3, 9, (3, 4), dtype=torch.uint8, **out),
        lambda **out: torch.randperm(9, dtype=torch.int32, **out),
        lambda **out: torch.normal(2.0, 3.0, (3, 4), **out),
        lambda **out: torch.normal(torch.ones(3, 1), torch.ones(4), **out),
        lambda **out: torch.bernoulli(torch.full((30,), 0.5), **out),
        lambda **out: torch.multinomial(torch.ones(3, 9), 2, **out),
    ],
)
def test_out_and_a_generator_of_ones_own_give_the_same_draws(call):
    expected = seeded(call, seed=5)
    out, state = expected.new_empty(0), torch.get_rng_state()
    assert call(out=out, generator=torch.Generator().manual_seed(5)) is out
    assert torch.equal(out, expected) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(3).uniform_(1, 0),
        lambda: torch.empty(3).uniform_(0, 1e39),
        lambda: torch.empty(3, dtype=torch.int64).normal_(),
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.normal(0.0, -torch.ones(3)),
        lambda: torch.empty(1).expand(3).normal_(),
        lambda: torch.empty(3).exponential_(0),
        lambda: torch.empty(3).geometric_(1),
        lambda: torch.randint(5, 5, (3,)),
        lambda: torch.randint(257, (3,), dtype=torch.uint8),
        lambda: torch.randperm(300, dtype=torch.uint8),
        lambda: torch.empty(3).bernoulli_(1.5),
        lambda: torch.bernoulli(torch.tensor([0.5, math.nan])),
        lambda: torch.multinomial(torch.zeros(3), 1),
        lambda: torch.multinomial(torch.tensor([1.0, -1.0]), 1),
        lambda: torch.multinomial(torch.ones(3), 4),
        lambda: torch.poisson(-torch.ones(3)),
        lambda: torch.dropout(torch.ones(3), 1.5, True),
    ],
)
def test_a_bad_call_raises_as_in_pytorch(call):
    with pytest.raises(RuntimeError) as ours:
        call()
    assert not isinstance(ours.value, samebits.SamebitsError)
    with samebits.reproducible(deterministic=False), pytest.raises(RuntimeError):
        call()


def test_an_empty_call_draws_nothing():
    state = torch.get_rng_state()
    empty = torch.randn(0, 3)
    found = torch.randperm(0), torch.randint(3, (0,)), torch.bernoulli(empty), F.dropout(empty), empty.multinomial(2)
    assert [x.shape for x in found] == [(0,), (0,), (0, 3), (0, 3), (0, 2)]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.poisson(empty).shape == torch._sample_dirichlet(empty).shape == (0, 3)


def test_dropout_has_one_mask_in_every_layout_and_form_and_saves_only_that():
    x = torch.randn(2, 6, 5, 7, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        expected = seeded(F.dropout, x, 0.3)
    assert saved == [torch.bool]
    last = seeded(F.dropout, x.to(memory_format=torch.channels_last), 0.3)
    assert torch.equal(last, expected) and last.is_contiguous(memory_format=torch.channels_last)
    in_place = seeded(F.dropout, x.clone(), 0.3, True, True)
    assert torch.equal(in_place, expected)
    with torch.inference_mode():
        assert torch.equal(seeded(F.dropout, x, 0.3), expected)
    assert torch.equal(seeded(torch.empty_like(x).bernoulli_, 0.7).bool(), expected != 0)
    for result in (expected, last, in_place):
        assert torch.equal(torch.autograd.grad(result, x, x)[0], expected)
    assert F.dropout(x, 0.3, training=False) is x and not F.dropout(x, 1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_activation_checkpoint_draws_its_mask_again(reentrant):
    x = torch.ones(99, requires_grad=True)
    result = checkpoint(F.dropout, x, use_reentrant=reentrant)
    result.backward(torch.ones(99))
    assert torch.equal(x.grad, result)


def test_a_plan_never_stands_in_for_a_draw(plans):
    x = torch.ones(200, requires_grad=True)
    results = [F.dropout(x) for _ in range(9)]
    assert len({digest(each) for each in results}) == len({digest(torch.rand(9)) for _ in results}) == 9
    assert all(torch.equal(torch.autograd.grad(each, x, x)[0], each) for each in results)


def test_keyed_sampling_draws_what_it_does_at_the_other_levels():
    weights, state = torch.ones(20, 50), torch.get_rng_state()
    with samebits.keyed_sampling(range(20)):
        drawn = torch.multinomial(weights, 1)[:, 0]
    assert torch.equal(torch.get_rng_state(), state)
    with samebits.reproducible(across="runs"):
        assert torch.equal(drawn, samebits.keyed_sample(weights, range(20), 0))


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, torch.randint(2**62, ())


def test_samplers_and_workers_repeat_and_share_no_numbers():
    def epochs():
        loader = DataLoader(random_split(Noise(), [6, 2])[0], 3, shuffle=True, num_workers=2)
        return torch.cat([torch.stack(batch) for _ in range(2) for batch in loader], 1)

    first = seeded(epochs)
    assert torch.equal(first, seeded(epochs)) and len(set(first[1].tolist())) == 12


@pytest.mark.parametrize("shape", [(45, 37), (3, 2, 4)])
def test_orthogonal_weights_are_orthogonal(shape):
    with counting() as ran:
        weights = nn.init.orthogonal_(torch.empty(shape), gain=2).flatten(1)
    assert ran["linalg_qr/householder"]
    with samebits.reproducible(deterministic=False):
        values = torch.linalg.svdvals(weights.double())
        assert (values - 2).abs().max() < 2e-6


@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5)])
def test_qr_is_lapacks(mode, shape):
    matrix = torch.randn(shape) * 1e25
    matrix[..., 0] = 0
    ours = torch.linalg.qr(matrix, mode)
    with samebits.reproducible(deterministic=False):
        for found, stock, scale in zip(ours, torch.linalg.qr(matrix, mode), (1, 1e25), strict=True):
            torch.testing.assert_close(found / scale, stock / scale)
            assert found.stride() == stock.stride()
