"""flex_attention's gradients for captured tensors, against dense attention in float64."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as flex

import samebits
from samebits.ops.attention import captured
from samebits.runtime.scalar_functions import to_text
from tests.harness import assert_same_bits, counting
from tests.mode.compat.passes.graphs import assert_near, calls, in_float64, rewritten, with_gradients

OP = "flex_attention_captured_backward"


@pytest.fixture
def on_cpu(monkeypatch):
    """PyTorch's dense fallback stands in for the kernels, and blocks are small."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(captured, "_SCORES_IN_BLOCK", 1100)
    monkeypatch.setattr(captured, "_FEWEST_QUERIES", 7)


def inputs(batch, heads, queries, keys, width, dtype=torch.float32, device="cpu", key_batch=None):
    """Queries, then keys and values with half as many heads, a relative bias and a slope for each head."""
    torch.manual_seed(0)
    shapes = [(batch, heads, queries, width), *[(key_batch or batch, heads // 2, keys, width)] * 2]
    found = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    found += [torch.randn(heads, queries + keys, device=device), torch.rand(heads, device=device) + 0.5]
    return [x.requires_grad_() for x in found]


def biased(bias, slopes, keys):
    return lambda score, b, h, i, j: torch.tanh(score * slopes[h] / 4) * 4 + bias[h, i - j + keys]


def dense(q, k, v, score_mod, mask_mod):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT / q.size(3) ** 0.5
    at = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    kept = flex.create_mask(mask_mod, *scores.shape, q.device)
    empty = ~kept.any(3, keepdim=True)
    scores = score_mod(scores, *at).masked_fill(~kept & ~empty, -torch.inf)
    return (scores.softmax(3) @ v).masked_fill(empty, 0), scores.logsumexp(3).masked_fill(empty[..., 0], 0)


def both_ways(make_score_mod, mask_mod, block_mask):
    """flex_attention and the dense formula. Each gives the output and the logsumexp, which is 0 for an empty row."""

    def ours(q, k, v, *learned):
        options = {"enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
        out, aux = flex.flex_attention(q, k, v, make_score_mod(*learned, k.size(2)), block_mask, **options)
        return out, aux.lse.masked_fill(aux.lse.isinf(), 0)

    return ours, lambda q, k, v, *learned: dense(q, k, v, make_score_mod(*learned, k.size(2)), mask_mod)


def documents(batch, length, device="cpu"):
    """Causal within documents that differ by sample. Query 0 sees nothing."""
    ids = torch.arange(length, device=device) // (length // 2 + torch.arange(batch, device=device)[:, None] * 3)
    return lambda b, h, i, j: (ids[b][i] == ids[b, j]) & (i > j)


def assert_served(ours, exact, args, tolerance, **options):
    with samebits.reproducible(), counting() as ran:
        compiled, graphs = rewritten(ours, **options)
        actual = with_gradients(compiled, *args)
    assert ran[OP] == 1
    assert not calls(graphs[1].children(), "zeros_and_scatter")
    assert_near(actual, with_gradients(exact, *in_float64(*args)), tolerance)
    return compiled


@pytest.mark.parametrize(("dtype", "key_batch", "tolerance"), [(torch.float32, 1, 1e-5), (torch.bfloat16, 3, 3e-2)])
def test_a_bias_and_slopes_with_masks_shared_heads_and_the_logsumexp(on_cpu, dtype, key_batch, tolerance):
    mask_mod = documents(3, 19)
    block_mask = flex.create_block_mask(mask_mod, 3, None, 15, 19, "cpu", BLOCK_SIZE=(2, 4))
    assert block_mask.full_kv_num_blocks.any()
    args = inputs(3, 4, 15, 19, 16, dtype, key_batch=key_batch)
    assert_served(*both_ways(biased, mask_mod, block_mask), args, tolerance)


def test_dynamic_sizes_with_no_mask(on_cpu):
    ours, exact = both_ways(biased, lambda b, h, i, j: j >= 0, None)
    ways = (lambda *args: ours(*args)[0]), (lambda *args: exact(*args)[0])
    compiled = assert_served(*ways, inputs(3, 4, 19, 21, 16), 1e-5, dynamic=True)
    args = inputs(5, 4, 30, 11, 16)
    with samebits.reproducible(), torch.compiler.set_stance("fail_on_recompile"):
        assert_near(with_gradients(compiled, *args), with_gradients(ways[1], *in_float64(*args)), 1e-5)


def test_a_whole_bias_buckets_and_constants(on_cpu):
    buckets = torch.randint(5, (40,))

    def make(whole, table, _):
        def score_mod(score, b, h, i, j):
            shifted = score + whole[b, h, i, j] * torch.tensor(0.5) + table[buckets[(i - j).abs()]] * (h + 1)
            return torch.where(j == 2, -float("inf"), shifted)

        return score_mod

    learned = [torch.randn(shape, requires_grad=True) for shape in ((2, 2, 20, 24), (5,))]
    assert_served(*both_ways(make, lambda b, h, i, j: j >= 0, None), inputs(2, 2, 20, 24, 16)[:3] + learned, 1e-5)


def test_only_listed_blocks_count_and_masked_indices_may_be_out_of_range(on_cpu):
    """As in the kernels. The dense fallback allows neither, so the op is called again with other arguments."""

    def diagonal(b, h, i, j):
        return i // 8 == j // 8

    ours, _ = both_ways(biased, diagonal, flex.create_block_mask(diagonal, None, None, 24, 24, "cpu", BLOCK_SIZE=8))
    function = captured.flex_captured_backward._init_fn
    spy = mock.patch.object(captured.flex_captured_backward, "_backend_fns", {None: mock.Mock(wraps=function)})
    with samebits.reproducible(), spy as functions:
        *_, bias_grad, slopes_grad = with_gradients(rewritten(ours)[0], *inputs(1, 2, 24, 24, 16))
    seen = functions[None].call_args.args
    *states, (_, _, counts, indices), size, score_mod, _, terms, tensors, numbers, learned = seen
    always = make_fx(lambda b, h, i, j: j >= 0)(*torch.zeros(4, dtype=torch.int32))
    mask_mod = to_text(always, always.graph.output_node().args, 4 + len(tensors), [])
    short = [x[:, :32] if x.dim() == 2 else x for x in tensors]
    grads = captured.flex_captured_backward(
        *states, [counts, indices], size, score_mod, mask_mod, terms, short, numbers, learned
    )
    torch.testing.assert_close(sorted(grads, key=torch.Tensor.dim), [slopes_grad, bias_grad[:, :32]])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_compiled_on_a_gpu_it_repeats_and_is_right(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(captured, "_SCORES_IN_BLOCK", 1 << 20)
    mask_mod = documents(2, 700, "cuda")
    ours, exact = both_ways(biased, mask_mod, flex.create_block_mask(mask_mod, 2, None, 700, 700, "cuda"))
    args = inputs(2, 4, 700, 700, 32, dtype, "cuda")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=False)
    if dtype == torch.bfloat16:
        first, *later = (with_gradients(compiled, *args)[-2] for _ in range(10))
        assert not all(torch.equal(first, each) for each in later), "the control didn't vary"

    with samebits.reproducible(), counting() as ran:
        first, *later = (with_gradients(compiled, *args) for _ in range(5))
    assert ran[OP] == 5, ran
    assert_near(first, with_gradients(exact, *in_float64(*args)), tolerance)
    for run in later:
        for again, expected in zip(run, first, strict=True):
            assert_same_bits(again, expected)
