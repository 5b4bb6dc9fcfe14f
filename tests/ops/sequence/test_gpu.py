"""Tier 4 for the linear recurrences. Most tests use the models' head sizes, and so share their compiled kernels."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samebits
from tests.harness import assert_same_bits
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync
from tests.ops.sequence.recurrences import (
    assert_accurate,
    assert_packed_as_alone,
    evaluate,
    ours,
    problem,
    strided,
    with_resets,
)

pytestmark = pytest.mark.gpu
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
MODELS = {
    "delta": {"groups": 2, "heads": 4, "keys": 128, "values": 128},
    "mamba": {"groups": 1, "heads": 20, "keys": 128, "values": 64},
}
each_op = pytest.mark.parametrize("op", MODELS)


def like_a_model(op, lengths, **options):
    return problem(op, lengths, BF16, "cuda", **MODELS[op], **options)


@each_op
@pytest.mark.parametrize(("lengths", "decay"), [([1, 0, 333, 64, 63], 0.02), ((2, 129), 5)])
def test_follows_the_recurrence(op, lengths, decay):
    given, upstream = like_a_model(op, lengths, decay=decay)
    with samebits.reproducible(fill_memory=True):  # so that reading unwritten scratch shows
        assert_accurate(strided(given), upstream)


@each_op
def test_with_no_state_in_or_out(op):
    """Training's variant, which the compiler makes anew."""
    given, (d_out, _) = like_a_model(op, (2, 200))
    del given["initial_state"]
    assert_accurate(given, (d_out, None))


@pytest.mark.parametrize(
    ("op", "dtype", "keys", "values"),
    [("delta", F16, 60, 44), ("delta", BF16, 200, 136), ("mamba", F16, 16, 80), ("delta", F32, 40, 44)],
    ids=str,
)
def test_other_sizes_and_types(op, dtype, keys, values):
    assert_accurate(*problem(op, [130, 7], dtype, "cuda", keys=keys, values=values))


@each_op
def test_float32_ignores_tf32_and_survives_resets(op, restored_precision):
    torch.set_float32_matmul_precision("medium")
    given, upstream = problem(op, (1, 100), F32, "cuda", bare=True)
    assert_accurate(with_resets(given), upstream)


@each_op
def test_packed_as_alone(op):
    assert_packed_as_alone(*like_a_model(op, [3, 0, 700, 64, 1, 127]))


@each_op
def test_repeats(op):
    given, upstream = like_a_model(op, [3000, 77, 5000])

    def call(given, upstream):
        return evaluate(ours, given, upstream)

    def control(*args):
        terms = call(*args)["out"].flatten().float()
        return terms.new_zeros(3).index_add(0, torch.arange(len(terms), device="cuda") % 3, terms)

    assert samebits.probe(control, given, upstream, runs=10, busy=True, cpu_control=False).distinct > 1
    assert samebits.probe(call, given, upstream, runs=50, busy=True, cpu_control=False).distinct == 1


@each_op
def test_needs_no_sync_and_replays_in_a_graph(op):
    given, upstream = like_a_model(op, [100, 0, 70])
    assert_no_host_sync(evaluate, ours, given, upstream)
    assert_a_graph_replays(evaluate, ours, given, upstream)


@each_op
def test_compiles_whole(op):
    given, upstream = like_a_model(op, [100, 70])
    compiled = torch.compile(ours, fullgraph=True)
    for actual, expected in zip(*(evaluate(fn, given, upstream).values() for fn in (compiled, ours)), strict=True):
        assert_same_bits(actual, expected)


def test_bad_bounds_stop_the_device():
    code = """
import torch
from tests.ops.sequence.recurrences import ours, problem
given, _ = problem("delta", [5, 5], torch.bfloat16, "cuda", groups=2, heads=4, keys=128, values=128)
given["cu_seqlens"][1] = 11
ours(**given)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode != 0
    assert "cu_seqlens must go from 0" in done.stdout + done.stderr
