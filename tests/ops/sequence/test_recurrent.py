"""The gated delta rule and Mamba-2's scan on the CPU: the reference, and the kernels in Triton's interpreter."""

import os
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from samebits.ops.sequence import recurrent
from tests.harness import assert_same_bits, kernels_on_cpu, overridden
from tests.ops.sequence.recurrences import (
    assert_accurate,
    assert_packed_as_alone,
    evaluate,
    is_float,
    ours,
    problem,
    strided,
    token_by_token,
    with_resets,
)

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"), reason="needs Triton's interpreter"
)
each_op = pytest.mark.parametrize("op", ["delta", "mamba"])
each_path = pytest.mark.parametrize(
    "path", [nullcontext, pytest.param(kernels_on_cpu, marks=interpreted)], ids=["reference", "kernels"]
)
# NumPy's, about the half of Γ that the kernels throw away.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@each_op
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize(("lengths", "bare"), [([0, 65, 1, 0, 9], False), ((2, 67), True)])
def test_reference_follows_the_recurrence(op, dtype, lengths, bare):
    assert_accurate(*problem(op, lengths, dtype, groups=2, heads=4, keys=12, values=21, bare=bare))


@interpreted
@pytest.mark.parametrize(
    ("op", "lengths", "dtype", "options"),
    [
        ("delta", [70, 0], F16, {"keys": 72, "values": 68}),
        ("delta", (2, 32), F32, {"groups": 2, "bare": True}),
        ("mamba", [0, 70], F16, {"heads": 1, "keys": 68, "values": 72}),
        ("mamba", (1, 5), F32, {"heads": 9, "bare": True}),
    ],
)
def test_kernels_follow_the_recurrence(op, lengths, dtype, options):
    given, upstream = problem(op, lengths, dtype, **options)
    with overridden(fill_memory=True), kernels_on_cpu():  # so that reading unwritten scratch shows
        assert_accurate(strided(given), upstream)


@each_op
@each_path
def test_a_weak_decay_survives_beside_an_overwhelming_one(op, path):
    given, upstream = problem(op, (1, 40), F32, heads=1, bare=True)
    with path():
        assert_accurate(with_resets(given), upstream)


@each_op
def test_strong_decay_everywhere(op):
    assert_accurate(*problem(op, (1, 70), F32, decay=30))


@each_op
def test_packed_as_alone(op):
    assert_packed_as_alone(*problem(op, [3, 0, 70, 64, 1], F32, keys=12, values=20))


@interpreted
def test_kernels_packed_as_alone():
    with kernels_on_cpu():
        assert_packed_as_alone(*problem("delta", [30, 35], F32, heads=1))


@interpreted
def test_kernels_write_all_that_they_keep():
    given, _ = problem("delta", [32, 0, 3], F32, heads=1)
    operands = [given[name] for name in ("q", "k", "v", "g", "beta")]
    with overridden(fill_memory=True), kernels_on_cpu():
        kept = torch.ops.samebits.recurrence(*operands, *[None] * 4, given["cu_seqlens"], 1.0, True, False, 0.0, 1.0)
    assert len(kept) > 2
    assert all(x.isfinite().all() for x in kept)


@each_op
def test_only_the_final_state_is_used(op):
    given, (_, d_final) = problem(op, (1, 9), F32)
    assert_accurate(given, (None, d_final))


@each_op
@pytest.mark.parametrize("lengths", [(2, 0), (0, 5), [0, 0]], ids=str)
def test_no_tokens(op, lengths):
    given, (d_out, d_final) = problem(op, lengths, F32)
    found = evaluate(ours, given, (d_out, d_final))
    assert found.pop("out").shape == d_out.shape
    assert torch.equal(found.pop("final"), given["initial_state"])
    assert torch.equal(found.pop("initial_state"), d_final)
    assert not any(grad.any() for grad in found.values())


@each_op
def test_autocast_rounds_the_operands_and_nothing_else(op):
    given, upstream = problem(op, (1, 9), F32)
    rounded = {name: x.bfloat16() if name in "qkvxBC" else x for name, x in given.items()}
    expected = evaluate(ours, rounded, upstream)
    with torch.autocast("cpu", BF16):
        actual = evaluate(ours, given, upstream)
    assert actual["out"].dtype == BF16
    for name, x in expected.items():
        assert_same_bits(actual[name].to(x.dtype), x)


@pytest.mark.parametrize(("op", "dynamic"), [("delta", True), ("mamba", False)])
def test_compiles_whole(op, dynamic):
    given, upstream = problem(op, [5, 9], F32, keys=12)
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for actual, expected in zip(*(evaluate(fn, given, upstream).values() for fn in (compiled, ours)), strict=True):
        assert_same_bits(actual, expected)


@interpreted
@each_op
def test_fake_results_are_shaped_as_the_kernels_are(op):
    given, upstream = problem(op, [3], F16, heads=1)
    described = []

    def noting(name):
        function = getattr(recurrent, name)

        def call(*args):
            results = function(*args)
            described.append([(x.shape, x.stride(), x.dtype) for x in results])
            return results

        return mock.patch.object(recurrent, name, call)

    with kernels_on_cpu(), noting("_forward"), noting("_backward"):
        evaluate(ours, given, upstream)
        with FakeTensorMode() as fake:
            faked = {name: fake.from_tensor(x) if torch.is_tensor(x) else x for name, x in given.items()}
            evaluate(ours, faked, [fake.from_tensor(x) for x in upstream])
    assert len(described) == 4
    assert described[:2] == described[2:]


@each_op
def test_second_derivatives_follow_the_recurrence(op):
    given, _ = problem(op, [5, 0, 3], F64, keys=4, values=6)
    query, key = ("q", "k") if op == "delta" else ("C", "B")
    leaves = [x.requires_grad_() for name, x in given.items() if is_float(x) and name != query]

    def twice(fn):
        loss = sum(y.square().sum() for y in fn(**given | {query: given[key]}))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    torch.testing.assert_close(twice(ours), twice(token_by_token))


@pytest.mark.parametrize(
    ("op", "name", "change", "error", "words"),
    [
        ("delta", "q", lambda x: x[:, :, :1], ValueError, r"q must have shape \[1, 6, 2, 16\], got \[1, 6, 1, 16\]"),
        ("delta", "v", lambda x: x[:, :, :3], ValueError, "3 heads of v must be a multiple of the 2 of k"),
        ("delta", "k", lambda x: x[0], ValueError, r"k must be \[batch, time"),
        ("delta", "v", lambda x: x.half(), TypeError, "q, k, v must have one dtype"),
        ("delta", "beta", lambda x: x.long(), TypeError, "beta must be bfloat16.*got torch.int64"),
        ("delta", "beta", lambda x: None, TypeError, "beta must be a tensor, got NoneType"),
        ("delta", "g", lambda x: x.to("meta"), ValueError, "g is on meta"),
        ("delta", "initial_state", lambda x: x[:1], ValueError, r"initial_state must have shape \[2, 4, 16, 16\]"),
        ("delta", "cu_seqlens", lambda x: x.float(), TypeError, "int32 or int64"),
        ("delta", "cu_seqlens", lambda x: x[:1], ValueError, r"sequences \+ 1"),
        ("delta", "cu_seqlens", lambda x: x.new_tensor([0, 7, 6]), ValueError, r"never fall; got \[0, 7, 6\]"),
        ("delta", "cu_seqlens", lambda x: x.new_tensor([0, 2, 5]), ValueError, "number of tokens, 6"),
        ("mamba", "x", lambda x: x.view(2, 3, 4, 16), ValueError, "batch must be 1, got 2"),
        ("mamba", "D", lambda x: x[:, None], ValueError, r"D must have shape \[4\]"),
        ("mamba", "A", lambda x: None, TypeError, "A must be a tensor"),
        ("mamba", "dt_limit", lambda x: x[::-1], ValueError, "dt_limit must be"),
    ],
)
def test_bad_calls(op, name, change, error, words):
    given, _ = problem(op, [2, 4], F32, groups=2, heads=4)
    with pytest.raises(error, match=words):
        ours(**given | {name: change(given[name])})
