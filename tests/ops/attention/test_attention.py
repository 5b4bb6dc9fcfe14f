"""Attention's routing and tiling, with float64 standing in for each cuDNN call. tests/gpu has the real ones."""

import ctypes
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from math import inf
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits
from samebits.errors import SamebitsWarning, UnsupportedError
from samebits.ops.attention import backward as attention_backward
from samebits.ops.attention import choice as attention_choice
from samebits.ops.attention import ops as attention
from samebits.ops.attention import tiles as tiling
from samebits.runtime import cudnn
from tests.ops.attention.exact import Call, exact, scores, with_gradients

aten = torch.ops.aten
HEAD = 2 * 24 * 24  # the workspace of one head of the calls below
LIMITS = {"whole": 100 * HEAD, "samples": 12 * HEAD, "groups": 4 * HEAD, "heads": 2 * HEAD, "blocks": HEAD // 4}
LIMITS["two blocks"] = 3 * HEAD // 2
CUT_INTO = {"whole": 1, "samples": 3, "groups": 12, "heads": 18, "blocks": 108, "two blocks": 18}  # of "grouped"
CALLS = {
    "causal": Call(3, 6, 6, 21, 21, 8, causal=True),
    "grouped": Call(3, 6, 2, 21, 21, 8, causal=True, layout="tokens first", scale=0.7),
    "one key head": Call(2, 5, 1, 19, 23, 8, layout="packed"),
    "expanded": Call(2, 2, 2, 24, 24, 8, layout="expanded"),
    "misaligned": Call(2, 2, 2, 17, 17, 8, layout="misaligned"),
}
MASKED = {
    mask: Call(3, 6, 6, 19, 23, 8, mask=mask, value_width=16)
    for mask in ("shared", "padding", "bias", "lowest", "empty rows")
}


def forward_stand_in(q, k, v, bias, dropout, causal, scale):
    assert bias is None or bias.isfinite().all()
    return exact(q, k, v, bias, causal, scale), scores(q, k, bias, causal, scale).logsumexp(-1, keepdim=True)


def at_address(like, address):
    span = like.itemsize * (1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True)))
    flat = torch.frombuffer((ctypes.c_char * span).from_address(address), dtype=like.dtype)
    return flat.as_strided(like.shape, like.stride())


@pytest.fixture
def calls(monkeypatch):
    """The operands of each backward call."""
    seen = []

    def graph_for(layouts, options, device):
        def launch(addresses, workspace):
            found = (x if x is None else at_address(x, addresses[uid]) for uid, x in enumerate(layouts, 1))
            backward(cudnn.Operands(*found), options)

        return SimpleNamespace(launch=launch, workspace_bytes=1)

    def backward(x, options):
        assert x.logsumexp.is_contiguous() and all(t.data_ptr() % 16 == 0 for t in x if t is not None)
        assert all(t.stride(3) == 1 and min(t.stride()) > 0 for t in x[:9])
        assert x.query.shape[:2].numel() * 2 * x.query.shape[2] * x.key.shape[2] <= tiling.WORKSPACE_BYTES
        seen.append(cudnn.Operands(*(t if t is None else t.clone() for t in x)))
        group = x.query.shape[1] // x.key.shape[1]
        k, v = (t.repeat_interleave(group, 1) for t in (x.key, x.value))
        chances = (scores(x.query, x.key, x.bias, options.causal, options.scale) - x.logsumexp).exp()
        slopes = chances * (x.grad @ v.mT - (x.grad * x.out).sum(-1, keepdim=True)) * options.scale
        x.grad_query.copy_(slopes @ k)
        x.grad_key.copy_((slopes.mT @ x.query).unflatten(1, (-1, group)).sum(2))
        x.grad_value.copy_((chances.mT @ x.grad).unflatten(1, (-1, group)).sum(2))

    monkeypatch.setattr(cudnn, "graph_for", graph_for)
    monkeypatch.setattr(cudnn, "generation", lambda device: 9)
    monkeypatch.setattr(cudnn, "frontend", lambda: "present")
    monkeypatch.setattr(attention, "fused_forward", forward_stand_in)
    monkeypatch.setattr(attention, "HALVES", (torch.float64,))
    monkeypatch.setattr(attention, "LEAST_SCORES", 0)
    monkeypatch.setattr(attention, "LEAST_LENGTH", 2)
    monkeypatch.setattr(attention_choice, "has_fused_kernels", lambda device: True)
    monkeypatch.setattr(tiling, "BLOCK", 4)
    monkeypatch.setattr(tiling, "FEW_HEADS", 2)
    attention_backward._plan.cache_clear()
    yield seen
    attention_backward._plan.cache_clear()
    tiling._tiles.cache_clear()


def assert_like_the_op(found, op, *args, **options):
    """Compiled code checks these against the meta kernel's."""
    with FakeTensorMode() as mode:
        wanted = op(*(mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in args), **options)
    for x, y in zip(found, wanted, strict=True):
        assert (x.shape, x.stride()) == (y.shape, y.stride()) if isinstance(y, torch.Tensor) else x == y


def flash_both_ways(call):
    q, k, v, upstream, _ = call.draw(torch.float64, "cpu")
    found, _ = attention.flash(q, k, v, 0.0, call.causal, scale=call.scale)
    assert_like_the_op(found, aten._scaled_dot_product_flash_attention, q, k, v, 0.0, call.causal)
    return found[0], (upstream, q, k, v, *found[:6], 0.0, call.causal, *found[6:8])


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("name", CALLS)
def test_flash_ops_are_exact_however_they_are_cut(name, limit, calls, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS[limit])
    call = CALLS[name]
    out, args = flash_both_ways(call)
    gradients, _ = attention.flash_backward(*args, scale=call.scale)
    torch.testing.assert_close((out, *gradients), call.expected(*call.draw(torch.float64, "cpu")))
    assert_like_the_op(gradients, aten._scaled_dot_product_flash_attention_backward, *args)
    if name == "grouped":
        assert len(calls) == CUT_INTO[limit]


@pytest.mark.parametrize("limit", ["whole", "groups", "two blocks", "blocks"])
@pytest.mark.parametrize("name", MASKED)
def test_efficient_ops_are_exact_with_masks(name, limit, calls, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS[limit])
    call = MASKED[name]
    q, k, v, upstream, mask = call.draw(torch.float64, "cpu")
    bias = attention.additive(mask, q.dtype).expand(*q.shape[:3], -1)
    (out, logsumexp, *stream), _ = attention.efficient(q, k, v, bias, True)
    assert_like_the_op((out, logsumexp, *stream), aten._scaled_dot_product_efficient_attention, q, k, v, bias, True)
    # PyTorch's own forward pass may mark an empty row in any of these ways.
    for mark in (0, -inf, inf) if name == "empty rows" else (None,):
        if mark is not None:
            logsumexp[:, :, 1:19:7] = mark
        args = (upstream, q, k, v, bias, out, logsumexp, *stream, 0.0, [True, True, True, False])
        gradients, _ = attention.efficient_backward(*args)
        torch.testing.assert_close((out, *gradients[:3]), call.expected(q, k, v, upstream, mask))
    assert_like_the_op(gradients, aten._scaled_dot_product_efficient_attention_backward, *args)
    assert all(x.bias.shape[1] == (x.query.shape[1] if name == "bias" else 1) for x in calls)


def test_a_causal_call_takes_more_heads_in_halves(calls, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS["heads"])
    monkeypatch.setattr(tiling, "FEW_HEADS", 8)
    call = CALLS["grouped"]
    gradients, _ = attention.flash_backward(*flash_both_ways(call)[1], scale=call.scale)
    torch.testing.assert_close(gradients, call.expected(*call.draw(torch.float64, "cpu"))[1:])
    assert [x.query.shape[1:3] for x in calls] == [*[(3, 12)] * 2, *[(3, 9)] * 4] * 3


def test_a_plan_is_made_once_and_serves_other_tensors(calls, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS["heads"])
    call = CALLS["causal"]
    # Equal layouts, at other offsets into their storage. The last is misaligned.
    for step, offset in enumerate((0, 2, 1)):
        drawn = [x * (step + 1) for x in call.draw(torch.float64, "cpu")[:4]]
        q, k, v, upstream = (F.pad(x.flatten(), (offset, 0))[-x.numel() :].view(x.shape) for x in drawn)
        found, _ = attention.flash(q, k, v, 0.0, True)
        gradients, _ = attention.flash_backward(upstream, q, k, v, *found[:6], 0.0, True, *found[6:8])
        torch.testing.assert_close(gradients, call.expected(*drawn, None)[1:])
    assert attention_backward._plan.cache_info()[:2] == (1, 2)


def test_gradients_get_strides_that_cudnn_cannot_write(calls):
    call = CALLS["causal"]
    *drawn, _ = call.draw(torch.float64, "cpu")
    q, k, v, upstream = (x.mT.contiguous().mT for x in drawn)
    found, _ = attention.flash(q, k, v, 0.0, True)
    gradients, _ = attention.flash_backward(upstream, q, k, v, *found[:6], 0.0, True, *found[6:8])
    torch.testing.assert_close(gradients, call.expected(*drawn, None)[1:])
    assert all(x.stride() == q.stride() for x in gradients)


def test_the_logsumexp_is_kept_where_only_the_mask_is_learned(calls, monkeypatch):
    def efficient(q, k, v, mask, with_logsumexp, *_, scale):
        calls.append(with_logsumexp)
        return [exact(q, k, v, mask)]

    ops = SimpleNamespace(_scaled_dot_product_efficient_attention=SimpleNamespace(default=efficient))
    monkeypatch.setattr(attention_choice, "aten", ops)
    q, k, v, _, mask = MASKED["bias"].draw(torch.float64, "cpu")
    with samebits.reproducible():
        assert attention_choice.attend(q, k, v, mask.requires_grad_()).requires_grad and calls == [True]
        assert attention_choice.attend(q.requires_grad_(), k, v, mask) is None


def test_what_cudnn_must_not_get_is_left_to_pytorch(calls, monkeypatch):
    q, k, v, upstream, mask = MASKED["bias"]._replace(value_width=8).draw(torch.float64, "cpu")
    (out, logsumexp, *stream), _ = attention.efficient(q, k, v, mask, True)
    saved = (upstream, q, k, v, mask, out, logsumexp, *stream)
    assert attention.efficient_backward(*saved, 0.0, [True] * 4) is None
    assert attention.efficient_backward(*saved, 0.1, [True, True, True, False]) is None
    assert attention.efficient(q, k, v, mask, True, 0.1) is None
    for bad in ((q, k, v, 0.1), (q, k, v, 0.0, True), (q[0], k, v), (q, k[:, :4], v[:, :4]), (q[:0], k[:0], v[:0])):
        assert attention.flash(*bad) is None
    _, args = flash_both_ways(CALLS["causal"])
    assert attention.flash_backward(*args[:10], 0.1, *args[11:]) is None and not calls
    monkeypatch.setattr(cudnn, "graph_for", lambda *args: None)
    assert attention.flash_backward(*args) is None
    monkeypatch.setattr(cudnn, "frontend", lambda: None)
    assert attention.flash_backward(*args) is None and attention.flash(q, k, v) is not None


def test_cudnns_own_backward_is_served_whole_or_refused(calls, monkeypatch):
    call = CALLS["grouped"]
    q, k, v, upstream, _ = drawn = call.draw(torch.float64, "cpu")
    out, logsumexp = forward_stand_in(q, k, v, None, 0.0, True, call.scale)
    args = (upstream, q, k, v, out, logsumexp, torch.tensor(5), torch.tensor(6), None, None, None, 21, 21, 0.1, True)
    torch.testing.assert_close(attention.cudnn_backward(*args, scale=call.scale)[0], call.expected(*drawn)[1:])
    assert [(x.seed.item(), x.offset.item()) for x in calls] == [(5, 6)]
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS["samples"])
    with pytest.raises(UnsupportedError, match="forward pass under the mode"):
        attention.cudnn_backward(*args)


@pytest.mark.parametrize("limit", ["whole", "samples", "groups", "heads"])
@pytest.mark.parametrize("mask", [None, "bias", "empty rows"])
def test_dropout_gets_an_op_for_each_tile(mask, limit, calls, monkeypatch):
    def forward(q, k, v, bias, dropout, causal, scale):
        assert dropout == 0.25 and len(tiling.tiles(q.shape, k.shape, causal)) == 1
        calls.append(q)
        return forward_stand_in(q, k, v, bias, dropout, causal, scale)

    monkeypatch.setattr(attention, "fused_forward", forward)
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", LIMITS[limit])
    call = CALLS["grouped"]._replace(mask=mask, causal=mask is None)
    *tensors, mask = call.draw(torch.float64, "cpu")
    found = with_gradients(lambda *qkv: attention_choice.attend(*qkv, mask, 0.25, **call.options()), *tensors)
    torch.testing.assert_close(found, call.expected(*tensors, mask))
    assert len(calls) == {"whole": 1, "samples": 2, "groups": 6, "heads": 12}[limit]


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 9), st.integers(64, 70_000), st.integers(0, 70_000))
def test_tiles_fit_and_cover_every_score_once(samples, key_heads, group, queries, keys):
    heads, causal = key_heads * group, keys < 20_000 and keys % 2 == 0
    keys = queries if causal else keys + 64
    plan, covered = tiling.tiles((samples, heads, queries), (samples, key_heads, keys), causal), 0
    for tile in plan:
        n, h, kh, rows, columns = (cut.stop - cut.start for cut in tile)
        assert 2 * n * h * rows * columns <= 2**30 and min(rows, columns) >= 64 and h % kh == 0
        assert (tile.key_heads.start, tile.key_heads.stop - 1) == (
            tile.heads.start // group,
            (tile.heads.stop - 1) // group,
        )
        covered += n * h * (rows * (rows + 1) // 2 if causal and tile.queries == tile.keys else rows * columns)
    assert covered == samples * heads * (queries * (queries + 1) // 2 if causal else queries * keys)
    assert len({str(tile) for tile in plan}) == len(plan)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 9), st.integers(64, 40_000), st.booleans())
def test_lanes_share_the_workspace_and_no_part_of_a_gradient(samples, key_heads, group, length, causal):
    plan = tiling.in_lanes((samples, key_heads * group, length), (samples, key_heads, length), causal)
    owners, needs, covered = {}, {}, 0
    for lane, tile in plan:
        n, h, _, rows, columns = (cut.stop - cut.start for cut in tile)
        needs[lane] = max(needs.get(lane, 0), 2 * n * h * rows * columns)
        covered += n * h * (rows * (rows + 1) // 2 if causal and tile.queries == tile.keys else rows * columns)
        for sample in range(samples)[tile.samples]:
            assert all(owners.setdefault((sample, head), lane) == lane for head in range(key_heads)[tile.key_heads])
    assert sum(needs.values()) <= 2**30 and len({str(tile) for _, tile in plan}) == len(plan)
    assert covered == samples * key_heads * group * (length * (length + 1) // 2 if causal else length**2)


def test_the_benchmarks_shapes_fill_the_workspace():
    assert len(tiling.tiles((4, 16, 4096), (4, 16, 4096), True)) == 2
    assert len(tiling.tiles((1, 8, 16384), (1, 8, 16384), True)) == 3
    assert [lane for lane, _ in tiling.in_lanes((1, 8, 16384), (1, 8, 16384), True)] == [0, 1] * 3


BIG = Call(4, 16, 16, 4096, 4096, 128, causal=True)
CUDNN = [SDPBackend.CUDNN_ATTENTION]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize(
    ("call", "backends", "dropout", "present", "ops"),
    [
        (BIG, CUDNN, 0.0, True, ["flash"]),
        (BIG._replace(keys=77), CUDNN, 0.0, True, ["efficient"]),
        (BIG._replace(key_heads=4, causal=False, mask="padding", keys=999), None, 0.0, True, ["efficient"]),
        (BIG, None, 0.1, True, ["cudnn", "cudnn"]),
        (BIG, CUDNN, 0.1, False, ["flash"]),
        (Call(1, 2, 2, 20_000, 20_000, 64), CUDNN, 0.1, True, ["flash"]),
    ],
)
def test_the_op_that_a_traced_cuda_call_gets(call, backends, dropout, present, ops, monkeypatch):
    monkeypatch.setattr(cudnn, "generation", lambda device: 9)
    monkeypatch.setattr(cudnn, "frontend", lambda: present or None)
    monkeypatch.setattr(attention_choice, "has_fused_kernels", lambda device: True)
    with samebits.reproducible(), sdpa_kernel(backends) if backends else nullcontext(), FakeTensorMode():
        q = torch.empty(call.samples, call.heads, call.queries, call.width, dtype=torch.bfloat16, device="cuda")
        k = q.new_empty(call.samples, call.key_heads, call.keys, call.width)
        mask = call.mask and q.new_empty(call.samples, 1, 1, call.keys, dtype=torch.bool)
        graph = make_fx(lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m, dropout, **call.options()))(
            q, k, mask
        )
    names = [str(node.target).split("_") for node in graph.graph.nodes if "scaled_dot" in str(node.target)]
    assert [name[4] for name in names] == ops


def test_other_calls_keep_pytorchs_choice_and_errors(calls):
    q, k, v, _, mask = CALLS["grouped"]._replace(mask="bias").draw(torch.float64, "cpu")
    with samebits.reproducible():
        assert attention_choice.attend(q, k, v, enable_gqa=True) is None
        with sdpa_kernel(SDPBackend.MATH):
            assert attention_choice.attend(q, k, v, mask, 0.1, enable_gqa=True) is None
        with sdpa_kernel(CUDNN):
            assert attention_choice.attend(q, k, v) is None
            assert attention_choice.attend(q, q, q, mask[..., :5]) is None
            assert attention_choice.attend(q, q, q, mask.requires_grad_()) is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_request_for_math_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(attention_choice, "has_fused_kernels", lambda device: True)
    monkeypatch.setattr(attention_choice, "_efficiently", lambda *_: "fused")
    q, mask = torch.ones(1, 2, 8, 8, dtype=torch.bfloat16), torch.ones(8, 8, dtype=torch.bool)
    math, efficient = SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION
    for context, expected in (
        (torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False), None),
        (sdpa_kernel([math, efficient, *CUDNN], set_priority=True), None),
        (sdpa_kernel([efficient, math, *CUDNN], set_priority=True), "fused"),
        (sdpa_kernel([math, *CUDNN], set_priority=True), None),
        (sdpa_kernel([*CUDNN, math], set_priority=True), "fused"),
    ):
        with samebits.reproducible(), context:
            assert attention_choice.attend(q, q, q, mask) == expected


@pytest.mark.parametrize("release", [None, (1, 34, 9)])
def test_an_old_package_is_named_and_an_absent_one_is_not(release, monkeypatch, recwarn):
    monkeypatch.setattr(cudnn, "frontend_release", lambda: release)
    assert cudnn.frontend.__wrapped__() is None
    assert ["older than 1.35" in str(w.message) for w in recwarn if w.category is SamebitsWarning] == [True] * bool(
        release
    )


@pytest.mark.skipif(find_spec("cudnn") is None, reason="needs samebits[cudnn]")
def test_the_package_accepts_the_graph_and_leaks_nothing():
    script = """
import torch
from samebits.runtime import cudnn
q, k, one = torch.empty(2, 4, 128, 64).half(), torch.empty(2, 2, 128, 64).half(), torch.zeros(1, 1, 1, 1).long()
operands = cudnn.Operands(q, k, k, q, q, torch.empty(2, 4, 128, 1), q, k, k, q.new_empty(2, 1, 128, 128), one, one)
graph = cudnn.describe(operands, cudnn.Options(0.125, True, 0.1), None)
graph.validate()
assert not graph._data_bindings
kept = cudnn.Graph.__new__(cudnn.Graph)
kept.built = graph
cudnn._alive.add(kept)
cudnn._graphs[()] = kept
print(sorted(x.uid for x in graph.tensors.values()))
del graph
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.strip(), done.returncode) == (str(list(range(1, 13))), 0), done.stderr
    assert "leak" not in done.stderr
