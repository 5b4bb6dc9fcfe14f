"""Large tensors go in pieces and small ones by all-gather, to the same bits and in bounded memory."""

import random
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from samebits.distributed import all_reduce, collectives, pieces, pipeline, reduce, reduce_scatter_tensor, stages
from samebits.distributed.call import REDUCE_SCATTER, Call, Operation
from samebits.ops._core.reference.exact import exact_sum
from tests.distributed.pool import Pool
from tests.distributed.test_collectives import each_path, taking, values
from tests.distributed.values import same_bytes


def test_a_range_of_any_layout_is_read_and_written_in_order():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
        tensor = torch.randn(*shape, 2)[..., 0].permute(rng.sample(range(len(shape)), len(shape)))
        expected = tensor.flatten().clone()
        start, stop = sorted(rng.randint(0, len(expected)) for _ in range(2))
        flat = pieces._read(tensor, range(start, stop), torch.empty(stop - start))
        assert torch.equal(flat, expected[start:stop])
        pieces._write(tensor, range(start, stop), expected[start:stop].neg_())
        assert torch.equal(tensor.flatten(), expected)


def _scattered(group, device, path):
    rank, ranks = group.rank(), group.size()
    with taking(path):
        for width in (3, 1001):
            rows = values(ranks, ranks * width)
            expected, mine = exact_sum(rows, 1).chunk(ranks)[rank], rows[rank].to(device)
            for offset in (0, 1, width - 1, width):
                reduce_scatter_tensor(out := (tensor := mine.clone())[offset : offset + width], tensor, group=group)
                assert same_bytes(out, expected)
            parts = [part.clone() for part in mine.chunk(ranks)]
            collectives.start([Call(REDUCE_SCATTER, parts[0], parts, Operation("sum"))], group, async_op=True).wait()
            assert same_bytes(parts[0], expected)
            reduce(tensor := mine.clone(), op=dist._make_nccl_premul_sum(0.3), group=group, group_dst=1)
            assert same_bytes(tensor, exact_sum(rows * 0.3, 1) if rank == 1 else mine)


@each_path
def test_outputs_inside_the_input_lists_and_factors(pool, device, path):
    pool.check(_scattered, device, path, size=3)


def _rounds(group):
    found = []
    with (
        mock.patch.object(collectives, "uses_pipeline", return_value=False),
        mock.patch.object(stages, "PIECE", 1 << 20),
    ):
        for length in (1000, 700_000):
            rows = values(group.size(), length)
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as to_all:
                all_reduce(tensor := rows[group.rank()].clone(), group=group)
            assert torch.equal(tensor, rows.double().sum(0).float())
            found.append(to_all.call_count)
    return found


def test_a_small_tensor_needs_no_all_to_all(pool):
    assert pool.run(_rounds, size=3) == [[0, 3]] * 3


def scratch(call, device):
    """The most bytes that a call holds beyond those held before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before


def worst_cases(group, device, columns, dtype=torch.float32):
    tensor = torch.ones(group.size() * 1023, columns, dtype=dtype, device=device)
    out, scaled = tensor.new_empty(columns, 1023).T, dist._make_nccl_premul_sum(0.5)
    calls = {
        "all_reduce": lambda: all_reduce(tensor, group=group),
        "strided and scaled": lambda: all_reduce(tensor.T, scaled, group),
        "reduce": lambda: reduce(tensor.T, group=group, group_dst=0),
        "reduce_scatter": lambda: reduce_scatter_tensor(out, tensor.T, scaled, group),
        "product": lambda: all_reduce(tensor.T, dist.ReduceOp.PRODUCT, group),
    }
    out.zero_()
    return {name: scratch(call, device) for name, call in calls.items()}


def _bounded_on_the_cpu(group):
    """With pieces of a few hundred kilobytes, since a tensor beyond the real ones takes seconds."""
    with mock.patch.object(pipeline, "COPIED", 1 << 19):
        worst_cases(group, "cpu", 65)
        return max(worst_cases(group, "cpu", 4097).values()), scratch(lambda: torch.ones(9 << 20), "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_scratch_does_not_grow_with_the_tensor(pool):
    for most, control in pool.run(_bounded_on_the_cpu, size=2):
        assert most < 8 << 20 and control > 30 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_scratch_on_a_gpu_stays_under_256_mib(size, backend):
    with Pool(size, backend) as ranks:
        # The last piece is nearly whole, and needs padding.
        for dtype in (torch.float32, torch.bfloat16):
            columns = 6 * stages.PIECE // (size * 1023 * dtype.itemsize) - 2 | 1
            for found in ranks.run(worst_cases, "cuda", columns, dtype):
                print(backend, dtype, {name: size >> 20 for name, size in found.items()})
                assert max(found.values()) <= 256 << 20
