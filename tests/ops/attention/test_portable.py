"""Attention across hardware: its reference, its C and Triton kernels, and what reaches them."""

from contextlib import contextmanager
from math import inf, nan
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.errors import UnsupportedError
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops.attention.cpu import portable as in_c
from tests.harness import (
    DEVICES,
    assert_same_bits,
    counting,
    instruction_sets,
    kernels_on_cpu,
    references_on_cpu,
    same_bytes,
    using_instructions,
)
from tests.ops.attention.arrangements import Sequence, attend, exact

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
thorough = pytest.mark.thorough
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@contextmanager
def across_hardware(mechanism="fused"):
    with samebits.reproducible(seed=1, across="hardware"), counting() as ran:
        yield
    assert ran[f"attention/{mechanism}"]


def draw(*shapes, dtype=F32):
    generator = torch.Generator().manual_seed(sum(map(sum, shapes)))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def case(queries, keys, dtype=F32, kind="", widths=(5, 3), heads=(2, 1), samples=1):
    """The query, the key, the value, the mask and the result's gradient. `kind` may name several things."""
    (own, shared), (width, value_width) = heads, widths
    shapes = (own, queries, width), (shared, keys, width), (shared, keys, value_width), (own, queries, value_width)
    query, key, value, upstream, noise = draw(
        *((samples, *x) for x in shapes), (samples, 1, queries, keys), dtype=dtype
    )
    visible, ahead = noise > (-1.5 if "holes" in kind else -inf), torch.arange(keys) - torch.arange(queries)[:, None]
    if "window" in kind:
        visible = visible & (ahead.abs() < 9)
    if "stripes" in kind:
        visible = visible & ((torch.arange(queries)[:, None] // 32 + torch.arange(keys) // 32) % 2 == 0)
    if "sharp" in kind:
        query = query * 12
    if "specials" in kind:
        visible[..., 2, :] = visible[..., :, 1] = False
        visible[..., 3:, 4] = visible[..., :-1, 5] = False
        key[..., 1, 0], value[..., 1, 0], query[..., 2, 0], value[..., 4, 1:3] = nan, inf, nan, torch.tensor([inf, nan])
        key[0, 0, 5, 0], upstream[0, 0, 1, 0], value[..., 2] = inf, inf, -0.0
    mask = noise.masked_fill(~visible, -inf) if "bias" in kind else None if visible.all() else visible
    return query, key, value, mask, upstream


def both_passes(inputs, device="cpu", function=attend, **options):
    *args, upstream = (x if x is None else x.detach().to(device) for x in inputs)
    leaves = [x.requires_grad_() for x in args if x is not None and x.is_floating_point()]
    out = function(*args, **options)
    return [x.cpu() for x in (out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype)))]


def ours(inputs, device="cpu", **options):
    with across_hardware():
        return both_passes(inputs, device, **options)


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


CASES = {
    "causal": (lambda: case(150, 140, heads=(2, 2)), {"is_causal": True, "dropout_p": 0.1}),
    "segments": (lambda: case(9, 610, kind="holes sharp"), {"scale": 1.0}),
    "stripes": (lambda: case(260, 70, kind="stripes"), {}),
    "specials": (lambda: case(7, 11, kind="specials bias holes", samples=2), {"dropout_p": 0.3}),
    "bfloat16": (lambda: case(140, 135, BF16, "window"), {"is_causal": True}),
    "float16": (lambda: case(20, 70, F16, "bias holes", (33, 70), (4, 2)), {"dropout_p": 0.5}),
    "wide": (lambda: case(18, 20, widths=(130, 20)), {}),
    "wide values": (lambda: case(3, 20, kind="holes", widths=(20, 130)), {}),
}


def each_case(*quick):
    return pytest.mark.parametrize("name", [x if x in quick else pytest.param(x, marks=thorough) for x in CASES])


@each_case("causal", "segments", "stripes", "specials")
def test_the_c_kernels_have_the_references_bits(name):
    inputs, options = CASES[name][0](), CASES[name][1]
    with references_on_cpu():
        expected = ours(inputs, **options)
    assert_all_same(ours(inputs, **options), expected)
    # As for more threads than heads.
    with mock.patch.object(in_c, "_parts", lambda *_: 2):
        assert_all_same(ours(inputs, **options), expected)


@pytest.mark.parametrize("instructions", [pytest.param(x, marks=thorough) for x in instruction_sets()])
def test_every_instruction_set_gives_them(instructions):
    calls = [(CASES[name][0](), CASES[name][1]) for name in ("causal", "segments", "specials", "float16")]
    expected = [ours(inputs, **options) for inputs, options in calls]
    fresh = {f"_{x}": CpuKernel(in_c.__file__, x, in_c._attend.constants) for x in ("attend", "gradients")}
    with using_instructions(instructions), mock.patch.multiple(in_c, **fresh):
        for (inputs, options), wanted in zip(calls, expected, strict=True):
            assert_all_same(ours(inputs, **options), wanted)


@contextmanager
def interpreting():
    from tests.interpreter import fused_multiply_adds

    with kernels_on_cpu(), fused_multiply_adds():
        yield


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_case("specials")
def test_the_triton_kernels_have_them_in_the_interpreter(name):
    inputs, options = CASES[name][0](), CASES[name][1]
    expected = ours(inputs, **options)
    with interpreting():
        assert_all_same(ours(inputs, **options), expected)


@thorough
@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tile", [(16, 16, 16, 1), (64, 64, 32, 8)], ids=str)
def test_other_tiles_give_the_same_bits(tile):
    kernels = pytest.importorskip("samebits.ops.attention.kernels.portable")
    inputs, tiles = case(3, 300, kind="holes", widths=(20, 3), heads=(1, 1)), [kernels.Tile(*tile)] * 3
    expected = ours(inputs, dropout_p=0.1)
    with interpreting(), mock.patch.object(kernels, "_tiles", lambda *_: kernels.Tiles(*tiles)):
        assert_all_same(ours(inputs, dropout_p=0.1), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_cpus_bits(name):
    inputs, options = CASES[name][0](), CASES[name][1]
    found, expected = ours(inputs, "cuda", **options), ours(inputs, **options)
    assert_all_same(found, expected)
    assert [x.stride() for x in found] == [x.stride() for x in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["", "holes", "bias window"])
@pytest.mark.parametrize("width", [64, 80, 128, 256])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_gpu_gives_them_at_the_sizes_of_models(dtype, width, kind):
    inputs, options = case(700, 1100, dtype, kind, (width, width), (8, 2), 3), {"dropout_p": 0.1, "is_causal": not kind}
    assert_all_same(ours(inputs, "cuda", **options), ours(inputs, **options))


@pytest.mark.parametrize(
    ("dtype", "queries", "keys"),
    [(F32, 16, 8192), (F32, 8192, 16), (F32, 128, 128)]
    + [pytest.param(*x, marks=thorough) for x in ((BF16, 16, 8192), (F16, 300, 300))],
    ids=str,
)
def test_the_error_is_at_most_twice_pytorchs(dtype, queries, keys):
    """With values and gradients that lean to one side, where a long chain loses most."""
    query, key, value, _, upstream = case(queries, keys, dtype, widths=(64, 64), heads=(2, 2))
    inputs = query, key, value + 1, None, upstream + 1
    wanted = both_passes([x if x is None else x.double() for x in inputs], function=exact)
    for found, stock, truth in zip(ours(inputs), both_passes(inputs), wanted, strict=True):
        assert (found - truth).norm() <= 2 * (stock - truth).norm()


@pytest.mark.parametrize("options", [{}, {"window": 280, "sinks": 2, "biased": True}], ids=["causal", "sinks"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_query_has_the_same_bits_in_every_arrangement(device, options):
    sequence = Sequence(device, F32, 330, 2, 1, **options)
    with across_hardware():
        whole = sequence.whole()
        differing = [
            name for name, call, rows in sequence.arrangements() if not same_bytes(call().detach(), whole[:, :, rows])
        ]
    assert differing == []


def test_what_hidden_keys_hold_changes_no_bit():
    query, key, value, _, upstream = case(40, 50)
    hidden = torch.arange(50) % 3 == 1
    for mask in ~hidden[None], torch.zeros(1, 50).masked_fill(hidden, torch.finfo(F32).min):
        expected = ours((query, key, value, mask, upstream))
        for filler in inf, nan:
            spoiled = (x.masked_fill(hidden[:, None], filler) for x in (key, value))
            assert_all_same(ours((query, *spoiled, mask, upstream)), expected)


def test_infinities_and_nan_get_through():
    query, key, value, _, upstream = case(6, 6, heads=(1, 1))
    odd = value.clone()
    odd[0, 0, 2, :2], odd[0, 0, 4, 0] = torch.tensor([inf, nan]), -inf
    out = ours((query, key, odd, None, upstream), is_causal=True)[0][0, 0]
    assert out[:2].isfinite().all() and out[:, 2].isfinite().all() and out[2:, 1].isnan().all()
    assert (out[2:4, 0] == inf).all() and out[4:, 0].isnan().all()
    # As when a scaled loss overflows.
    upstream[0, 0, 3, 0] = inf
    found = ours((query, key, value, None, upstream), is_causal=True)[1:]
    assert [x[0, 0].isnan().any(1).tolist() for x in found] == [[at == 3 for at in range(6)]] + [
        [at <= 3 for at in range(6)]
    ] * 2


@pytest.mark.parametrize("fill", [-inf, torch.finfo(F32).min])
def test_rows_that_see_nothing_are_as_in_pytorch(fill):
    inputs = case(6, 9, kind="bias")
    inputs[3][..., 3, :] = fill
    torch.testing.assert_close(ours(inputs), both_passes(inputs))


@pytest.mark.parametrize("dropout", [0.25, 1.0])
def test_dropout_drops_its_share_and_both_passes_drop_the_same(dropout):
    query, key, _, _, upstream = inputs = case(70, 70, widths=(5, 70), heads=(2, 2))
    # With the identity for values, the result is the weights.
    weights = ours((query, key, torch.eye(70).expand(1, 2, 70, 70), None, upstream), dropout_p=dropout)[0]
    kept = weights != 0
    assert abs(kept.double().mean() - (1 - dropout)) < 0.02
    assert dropout == 1 or len(kept.flatten(0, 2).unique(dim=0)) == 140

    def dropped(q, k, v, _):
        return ((q @ k.mT / 5**0.5).softmax(-1) * kept / ((1 - dropout) or 1)) @ v

    torch.testing.assert_close(ours(inputs, dropout_p=dropout), both_passes(inputs, function=dropped))


def test_each_call_draws_anew_and_a_checkpoint_draws_again():
    inputs = case(9, 9)
    with across_hardware():
        first, second = (both_passes(inputs, dropout_p=0.5) for _ in range(2))
    assert not same_bytes(first, second)
    again = ours(inputs, function=lambda *args: checkpoint(attend, *args, dropout_p=0.5, use_reentrant=False))
    assert_all_same(again, first)


def test_no_backend_stride_or_plan_changes_a_bit(plans):
    inputs = case(20, 30, kind="holes", heads=(4, 2), samples=2)
    expected = ours(inputs)
    for backend in SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend):
            assert_all_same(ours(inputs), expected)
    for order in (0, 1, 3, 2), (0, 2, 1, 3), (2, 1, 0, 3):
        assert_all_same(ours([x.permute(order).contiguous().permute(order) for x in inputs]), expected)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3), (5, 7), (5, 3)),
        ((2, 3, 2, 5, 8), (3, 1, 7, 8), (7, 8), (3, 1, 1, 7), (2, 3, 2, 5, 8)),
        ((2, 2, 0, 8), (2, 2, 7, 8), (2, 2, 7, 8), (0, 7), (2, 2, 0, 8)),
    ],
    ids=["matrices", "broadcast", "empty"],
)
def test_other_shapes_and_float64(shapes, dtype):
    inputs, function = draw(*shapes, dtype=dtype), F.scaled_dot_product_attention
    with across_hardware("fused" if dtype == F32 and 0 not in shapes[0] else "composed"):
        found = both_passes(inputs, function=function)
    expected = both_passes(inputs, function=lambda *args: function(*args) + 0 * args[3].sum())
    torch.testing.assert_close(found, expected)


def test_second_derivatives():
    def penalty(*args, function=attend):
        slopes = torch.autograd.grad(function(*args).square().sum(), args, create_graph=True)
        return slopes[0] * sum(x.square().sum() for x in slopes[1:])

    inputs = case(4, 6, kind="bias", widths=(3, 3))
    expected = both_passes(inputs, function=lambda *args: penalty(*args, function=exact))
    torch.testing.assert_close(ours(inputs, function=penalty), expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_graph_of_the_backward_pass_drops_the_same():
    *leaves, _, upstream = inputs = case(9, 9)
    with across_hardware():
        out = attend(*(x.requires_grad_() for x in leaves), dropout_p=0.5)
        found = torch.autograd.grad(out, leaves, upstream, create_graph=True)
    torch.testing.assert_close([*found], ours(inputs, dropout_p=0.5)[1:])


def test_transforms_take_one_way_on_every_device():
    query, key, value, *_ = case(5, 6, widths=(8, 8), heads=(2, 2), samples=3)

    def results():
        mapped = torch.vmap(lambda q: attend(q, key, value, is_causal=True))(torch.stack([query, -query]))
        return mapped, torch.func.grad(lambda q: attend(q, key, value).square().sum())(query)

    with sdpa_kernel(SDPBackend.MATH):
        expected = results()
    with samebits.reproducible(across="hardware"), counting() as ran:
        torch.testing.assert_close(found := results(), expected)
        assert_same_bits(found[0][1], attend(-query, key, value, is_causal=True))
        noisy = torch.vmap(lambda q: attend(q, key, value, dropout_p=0.5), randomness="different")
        assert not torch.equal(*noisy(torch.stack([query, query])))
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(lambda q: attend(q, key, value, dropout_p=0.5))(query[None])
    assert (ran["attention/fused"], ran["attention/composed"]) == (3, 1)


def test_a_vectorized_jacobian_has_the_bits_of_a_loop():
    inputs = case(2, 3)[:3]
    with across_hardware():
        assert_all_same(*(torch.autograd.functional.jacobian(attend, inputs, vectorize=x) for x in (True, False)))


def test_bad_arguments_raise_pytorchs_errors_and_a_backends_op_is_refused():
    query, key, value, *_ = case(5, 5, widths=(8, 8))
    with samebits.reproducible(across="hardware"):
        for inputs in (key, key[..., :3], value), (key, key, value, torch.ones(5, 4) > 0):
            with pytest.raises(RuntimeError, match="size"):
                F.scaled_dot_product_attention(*inputs)
        with pytest.raises(RuntimeError, match="dtype"):
            F.scaled_dot_product_attention(key, key.half(), value)
        with pytest.raises(RuntimeError, match="dropout"):
            attend(query, key, value, dropout_p=1.5)
        with pytest.raises(UnsupportedError, match="flash_attention_for_cpu"):
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(key, key, value)
