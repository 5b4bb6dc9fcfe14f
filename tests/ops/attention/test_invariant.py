"""Attention across batches: in C, in Triton's interpreter, and on a GPU."""

from contextlib import contextmanager, nullcontext
from math import inf, nan

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.ops._core.native import native
from tests.harness import DEVICES, assert_same_bits, counting, kernels_on_cpu, references_on_cpu, same_bytes
from tests.ops.attention.arrangements import Sequence, attend, exact

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
TOLERANCE = {F32: 3e-6, BF16: 2e-2, F16: 3e-3, F64: 1e-14}
KINDS = {
    "causal": {},
    "both ways": {"causal": False},
    "window": {"window": 70},
    "window both ways": {"window": 9, "causal": False},
    "sinks": {"window": 70, "sinks": 3},
    "bias": {"biased": True},
}
WIDTHS = [(1, 3), (20, 7), (64, 64), (192, 128), (300, 260)]


@contextmanager
def across_batches():
    with samebits.reproducible(across="batches"), counting() as ran:
        yield
    assert any(name.startswith("attention") for name in ran)


def assert_close(actual, expected, times=1):
    tolerance = times * TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


def differing(sequence, names=None):
    whole = sequence.whole()
    assert_close(whole, native(exact, *sequence.inputs, sequence.mask()))
    chosen = [each for each in sequence.arrangements() if names is None or each[0].startswith(names)]
    return [name for name, call, rows in chosen if not same_bytes(call().detach(), whole[:, :, rows])]


def test_pytorchs_own_differs():
    assert differing(Sequence("cpu", F32, 150), ("holes", "after right", "a later", "a tree"))
    assert differing(Sequence("cpu", F32, 150), ("padded", "packed", "dynamic"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_a_query_has_the_same_bits_in_every_arrangement(device, dtype, kind):
    sequence = Sequence(device, dtype, 150 if device == "cpu" else 1200, width=64, **KINDS[kind])
    with across_batches():
        assert differing(sequence) == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "length", "options", "names"),
    [
        (F16, 40, {}, ("no mask", "padded with finfo", "padded with -", "dynamic", "static cache (39")),
        (F32, 160, {"window": 60, "heads": 4}, ("sliding cache (80", "sliding cache (159")),
        (BF16, 3, {"biased": True, "heads": 3}, ("padded with NaN", "packed", "in a", "unaligned", "a later")),
        (F32, 36, {}, ("holes of finfo", "after right", "a tree")),
        (F32, 40, {"window": 36, "sinks": 2}, ("sliding cache (39",)),
        (F32, 5, {"width": 130, "value_width": 129}, ("no mask", "transposed", "after right")),
    ],
    ids=["causal", "window", "bias", "holes", "sinks", "wide"],
)
def test_the_gpus_kernel_in_the_interpreter(dtype, length, options, names, monkeypatch):
    # AMD's tiles are the smallest, and so the quickest here.
    monkeypatch.setattr(pytest.importorskip("samebits.ops.attention.kernels.forward"), "ROCM", True)
    sequence = Sequence("cpu", dtype, length, **{"heads": 1, "key_heads": 1} | options)
    with kernels_on_cpu(), across_batches():
        assert differing(sequence, names) == []


@pytest.mark.parametrize(("width", "value_width"), WIDTHS)
@pytest.mark.parametrize("device", DEVICES)
def test_any_widths(device, width, value_width):
    sequence = Sequence(device, F32 if device == "cpu" else BF16, 90, 6, 2, width, value_width)
    with across_batches():
        assert differing(sequence, ("packed", "static", "holes")) == []


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
def test_the_cpus_kernel_has_the_references_bits_on_any_threads(dtype):
    sequence, threads = Sequence("cpu", dtype, 70, width=5, value_width=19, biased=True), torch.get_num_threads()
    holes = sequence.draw(70, 70) > 0
    sequence.value[0, 0, 9, 2], sequence.key[0, 1, 30, 0], sequence.query[0, 0, 3, 0] = inf, nan, inf
    masks = None, holes, sequence.mask(holes, fill=torch.finfo(dtype).min), sequence.mask(holes).float()

    def results():
        return torch.cat([attend(*sequence.inputs, mask, is_causal=True) for mask in masks])

    with across_batches():
        with references_on_cpu():
            expected = results()
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            assert_same_bits(results(), expected)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_what_hidden_keys_hold_changes_no_bit(device, dtype):
    sequence = Sequence(device, dtype, 150, width=64)
    (query, key, value), hidden = sequence.inputs, sequence.draw(150) > 0
    with across_batches():
        for mask in ~hidden[None], sequence.mask(~hidden[None], fill=torch.finfo(dtype).min):
            expected = attend(query, key, value, mask)
            for filler in 0, -60000, inf, nan:
                spoiled = (x.masked_fill(hidden[:, None], filler) for x in (key, value))
                assert_same_bits(attend(query, *spoiled, mask), expected)
        value[:, :, 100] = nan
        assert attend(query, key, value, is_causal=True).isnan().all(-1)[0, 0].tolist() == [False] * 100 + [True] * 50


@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_see_nothing_are_as_in_pytorch(device):
    sequence = Sequence(device, F32, 20, width=64)
    sequence.visible[3] = False
    with across_batches():
        for fill in None, -inf:
            assert not attend(*sequence.inputs, sequence.mask(fill=fill))[:, :, 3].any()
        mask = sequence.mask(fill=torch.finfo(F32).min)
        assert_close(attend(*sequence.inputs, mask), native(exact, *sequence.inputs, mask))


@pytest.mark.parametrize(
    ("query", "key", "value", "mask"),
    [
        ((5, 8), (7, 8), (7, 3), (5, 7)),
        ((2, 5, 8), (2, 7, 8), (2, 7, 8), (2, 1, 7)),
        ((1, 2, 5, 8), (3, 2, 7, 8), (3, 1, 7, 8), (5, 1)),
        ((2, 3, 2, 5, 8), (3, 1, 7, 8), (7, 8), (3, 1, 5, 7)),
        ((2, 2, 0, 8), (2, 2, 7, 8), (2, 2, 7, 8), (0, 7)),
        ((2, 2, 5, 8), (2, 2, 0, 8), (2, 2, 0, 8), (5, 0)),
    ],
    ids=str,
)
def test_other_ranks_and_broadcasting(query, key, value, mask):
    inputs = [torch.randn(shape, dtype=F64, requires_grad=True) for shape in (query, key, value, mask)]

    def results():
        out = F.scaled_dot_product_attention(*inputs)
        return out, torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)

    expected = results()
    with samebits.reproducible(across="batches"):
        torch.testing.assert_close(results(), expected)


def test_bad_arguments_raise_pytorchs_errors():
    query, key, value = Sequence("cpu", F32, 5).inputs
    with samebits.reproducible(across="batches"):
        for inputs in (query, key, value), (key, key[..., :3], value), (key, key, value, torch.ones(5, 4) > 0):
            with pytest.raises(RuntimeError, match="size"):
                F.scaled_dot_product_attention(*inputs)
        with pytest.raises(RuntimeError, match="dtype"):
            F.scaled_dot_product_attention(key, key.half(), value)


@pytest.mark.parametrize("case", ["causal", "oblong", "padded", "learned", "narrow values"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_right_and_repeat(device, dtype, case):
    length, narrow = 70 if device == "cpu" else 1100, 32 * (case == "narrow values")
    sequence = Sequence(device, dtype, length, 16, 4, 64, narrow, biased=case == "learned")
    sequence.visible[:, :3] = False
    query, key, value = sequence.inputs
    mask, causal = (sequence.mask(), False) if case in ("padded", "learned") else (None, True)
    leaves = [query[:, :, : length // 2] if case == "oblong" else query, key, value] + [mask] * (case == "learned")
    leaves = [x.requires_grad_() for x in leaves]
    upstream = sequence.draw(*leaves[0].shape[:3], value.shape[3])
    expected = torch.autograd.grad(exact(*leaves[:3], mask, causal), leaves, upstream.double())
    with across_batches():
        found = torch.autograd.grad(attend(*leaves[:3], mask, is_causal=causal), leaves, upstream)
        again = checkpoint(attend, *leaves[:3], mask, is_causal=causal, use_reentrant=False)
        assert same_bytes(torch.autograd.grad(again, leaves, upstream), found)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 8)


def test_second_derivatives():
    sequence = Sequence("cpu", F64, 3, 2, 1, 2, biased=True)
    leaves = [x.requires_grad_() for x in (*sequence.inputs, sequence.bias)]
    with across_batches():
        assert torch.autograd.gradgradcheck(lambda *args: attend(*args, is_causal=True), leaves, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_drops_and_repeats(device):
    inputs = [x.requires_grad_() for x in Sequence(device, BF16, 40, width=64).inputs]

    def results(dropout):
        with samebits.reproducible(seed=1, across="batches"):
            out = attend(*inputs, dropout_p=dropout)
            return out.detach(), torch.autograd.grad(out.sum(), inputs)

    assert same_bytes(results(0.5), results(0.5))
    assert not same_bytes(results(0.5), results(0))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_inference_mode_and_vmap_give_the_same_bits(device):
    sequence = Sequence(device, BF16, 40, 2, 2, 64)
    with across_batches():
        expected = attend(*sequence.inputs, is_causal=True)
        for context in nullcontext(), torch.inference_mode():
            with context, torch.autocast(device, BF16):
                assert_same_bits(attend(*(x.float() for x in sequence.inputs), is_causal=True), expected)
        mapped = torch.vmap(lambda *args: attend(*args, is_causal=True))(*(x[None] for x in sequence.inputs))
        assert_same_bits(mapped[0], expected)


@pytest.mark.parametrize(
    ("device", "backend", "more"),
    [
        ("cpu", "flash_attention_for_cpu", ()),
        pytest.param("cuda", "flash_attention", (), marks=pytest.mark.gpu),
        pytest.param("cuda", "efficient_attention", (None, True), marks=pytest.mark.gpu),
        pytest.param("cuda", "cudnn_attention", (None, True), marks=pytest.mark.gpu),
    ],
)
def test_each_backends_own_op_gives_the_same_bits(device, backend, more):
    inputs = [x.requires_grad_() for x in Sequence(device, BF16, 100, 2, 2, 64).inputs]
    expected = torch.autograd.grad(exact(*inputs, causal=True).sum(), inputs)
    with across_batches():
        out = getattr(torch.ops.aten, f"_scaled_dot_product_{backend}")(*inputs, *more, 0.0, True)[0]
        assert_same_bits(out, attend(*inputs, is_causal=True))
        for actual, wanted in zip(torch.autograd.grad(out.sum(), inputs), expected, strict=True):
            assert_close(actual, wanted, 4)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_the_output_lies_as_pytorchs_does(device, dtype):
    inputs = [torch.cat([x, x, x]) for x in Sequence(device, dtype, 20, 2, 2, 64).inputs]
    tokens_first = [x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for x in inputs]
    for laid in inputs, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs], tokens_first:
        expected = attend(*laid).stride()
        with across_batches():
            assert attend(*laid).stride() == expected
