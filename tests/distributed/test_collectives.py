"""Each function that starts with an underscore runs on every rank of a group."""

import csv
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from samebits import SamebitsError
from samebits.distributed import (
    agreement,
    all_reduce,
    background,
    collectives,
    pipeline,
    reduce,
    reduce_scatter_tensor,
    stages,
)
from samebits.distributed.call import Operation
from samebits.ops._core.reference.exact import exact_sum
from tests.distributed.pool import DIED, Pool
from tests.distributed.values import FLOATS, hard_columns, same_bytes
from tests.harness import counting

# NCCL's path is "stages". Gloo can run it too.
CPU_PATHS = [("cpu", "pipeline"), ("cpu", "stages")]
each_path = pytest.mark.parametrize(
    ("device", "path"), [*CPU_PATHS, pytest.param("cuda", "stages", marks=pytest.mark.gpu)]
)


@contextmanager
def taking(path):
    """With pieces so small that a few hundred elements need several."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(pipeline, "PIECE", 512))
        stack.enter_context(mock.patch.object(pipeline, "COPIED", 2048))
        stack.enter_context(mock.patch.multiple(stages, PIECE=2048, GATHERED=256))
        if path == "stages":
            stack.enter_context(mock.patch.object(collectives, "uses_pipeline", return_value=False))
        ran = stack.enter_context(counting())
        yield
    assert {name.partition("/")[2] for name in ran} == {"", path}


def values(ranks, *shape, dtype=torch.float32, seed=0):
    return torch.randn(ranks, *shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def _exact(group, device, path):
    rank, ranks = group.rank(), group.size()
    with taking(path):
        for number, (op, dtype) in enumerate(itertools.product((ReduceOp.SUM, ReduceOp.AVG), FLOATS)):
            divisor = ranks if op == ReduceOp.AVG else 1
            rows = hard_columns(dtype, ranks, each=35)
            expected, mine = exact_sum(rows, divisor), rows[(rank + number) % ranks].to(device)
            assert all_reduce(tensor := mine.clone(), op, group) is None
            assert same_bytes(tensor, expected)
            reduce(tensor := mine.clone(), dist.get_global_rank(group, number % ranks), op, group)
            assert same_bytes(tensor, expected if rank == number % ranks else mine)
            reduce_scatter_tensor(out := mine.new_empty(len(mine) // ranks), source := mine.clone(), op, group)
            assert same_bytes(out, expected.chunk(ranks)[rank]) and same_bytes(source, mine)


@each_path
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_sums_and_means_are_exact(pool, size, device, path):
    pool.check(_exact, device, path, size=size)


def _layouts(group, device, path):
    rank, ranks = group.rank(), group.size()
    with taking(path):
        for length in (0, 1, 2, 5, 6, 97, 192, 193, 353):
            rows = values(ranks, length)
            all_reduce(tensor := rows[rank].to(device, copy=True), group=group)
            assert same_bytes(tensor, exact_sum(rows, 1) if length else rows[0])
        rows = values(ranks, 6, 114)
        expected, mine = exact_sum(rows.flatten(1), 1).view(6, 114), rows[rank].to(device)

        # Strides may differ among ranks.
        all_reduce(tensor := mine.T.contiguous().T if rank else mine.clone(), group=group)
        assert same_bytes(tensor, expected)
        reduce((tensor := mine.clone())[:, ::2], group=group, group_dst=0)
        assert same_bytes(tensor[:, ::2], (mine if rank else expected)[:, ::2])
        assert same_bytes(tensor[:, 1::2], mine[:, 1::2])
        reduce_scatter_tensor(out := mine.new_empty(114, 6 // ranks).T, mine, group=group)
        assert same_bytes(out, expected.chunk(ranks)[rank])
        for place in (rank, 0):
            tensor = mine.clone()
            reduce_scatter_tensor(tensor.chunk(ranks)[place], tensor, group=group)
            assert same_bytes(tensor.chunk(ranks)[place], expected.chunk(ranks)[rank])

        for view in (lambda x: x, torch.conj):
            all_reduce(view((tensor := mine.clone()).view(torch.complex64)), group=group)
            assert same_bytes(tensor, expected)
        weight = mine.clone().requires_grad_()
        loss = weight.square().sum()
        all_reduce(weight, group=group, async_op=True).wait()
        loss.backward()
        with torch.inference_mode():
            tensor = mine.clone()
        all_reduce(tensor, group=group, async_op=True).wait()
        assert same_bytes(weight, expected) and same_bytes(tensor, expected)


@each_path
def test_odd_sizes_strides_and_kinds_of_tensor(pool, device, path):
    pool.check(_layouts, device, path, size=3)


def _other_ops(group, device):
    rank, ranks = group.rank(), group.size()
    rows = values(ranks, 50)
    rows[:, 0], rows[0, 0], rows[-1, 1] = 0.0, -0.0, torch.nan
    for op, stock in ((ReduceOp.MAX, torch.amax), (ReduceOp.MIN, torch.amin), (ReduceOp.PRODUCT, torch.prod)):
        results = [rows[(rank + turn) % ranks].to(device, copy=True) for turn in range(2)]
        for tensor in results:
            all_reduce(tensor, op, group)
        assert same_bytes(*results) and bool(results[0][0].signbit()) == (op != ReduceOp.MAX or ranks == 1)
        torch.testing.assert_close(results[0].cpu(), stock(rows.double(), 0).float(), equal_nan=True)
    all_reduce(tensor := rows[rank].to(device, copy=True), dist._make_nccl_premul_sum(0.3), group)
    assert same_bytes(tensor, exact_sum(rows * 0.3, 1))
    halves, factor = values(ranks, ranks, 400).bfloat16().to(device), torch.tensor([0.5], device=device)
    out = torch.empty_like(halves[0, 0])
    reduce_scatter_tensor(out, halves[rank], dist._make_nccl_premul_sum(factor), group, async_op=True).wait()
    assert same_bytes(out, exact_sum(halves[:, rank].cpu(), 2))

    with counting() as ran:
        all_reduce(tensor := torch.tensor([2**60 + rank], device=device), group=group)
        reduce_scatter_tensor(out := tensor.new_empty(1), torch.arange(ranks, device=device), group=group)
    assert (int(tensor), int(out), ran) == (sum(2**60 + each for each in range(ranks)), ranks * rank, {})

    dense = values(ranks, 4, 5, 2) * (values(ranks, 4, 5, 1, seed=1) > 0)
    dense[0] = 0
    all_reduce(tensor := dense[rank].to_sparse(2).to(device), ReduceOp.AVG, group)
    assert torch.equal(tensor.to_dense().cpu().flatten(), exact_sum(dense.flatten(1), ranks))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_ops_integers_and_sparse_tensors(pool, device):
    pool.check(_other_ops, device, size=3)


def _placements(group):
    rank, ranks = group.rank(), group.size()
    rows, found = values(ranks, 600_011), {dist.all_reduce: set(), all_reduce: set()}
    for function, results in found.items():
        for order, (start, stop) in zip(
            itertools.islice(itertools.permutations(range(ranks)), 3),
            ((0, None), (0, 1001), (499, 30_000)),
            strict=True,
        ):
            function(tensor := rows[order[rank], start:stop].clone(), group=group)
            results.add(tensor[500 - start : 1000 - start].numpy().tobytes())
    all_reduce(tensor := rows[rank].clone(), group=group)
    assert torch.equal(tensor, rows.double().sum(0).float())
    return list(found.values())


def test_neither_the_holder_nor_the_place_matters_as_it_does_to_gloo(pool):
    stock, exact = zip(*pool.run(_placements), strict=True)
    assert len(stock[0]) > 1
    assert len(set().union(*exact)) == 1


def _in_flight(group, device, path):
    rank, ranks = group.rank(), group.size()
    rows, delays = values(ranks, 6, 301), random.Random(rank)
    tensors, works = list(rows[rank].to(device, copy=True)), []
    with taking(path):
        for number, tensor in enumerate(tensors):
            time.sleep(delays.random() / 50)
            works.append(all_reduce(tensor, group=group, async_op=number != rank))
            # Gloo would pair this with a stage of ours, if ours were collectives started by a thread.
            dist.all_reduce(count := torch.ones(1, device=device), group=group)
            assert count == ranks
        for work in filter(None, works[:: 1 if rank % 2 else -1]):
            assert isinstance(work, dist.Work) and work.wait()

        def again(done):
            return all_reduce(done.wait()[0], ReduceOp.MAX, group, async_op=True).get_future().wait()[0]

        chained = all_reduce(rows[rank, 0].to(device, copy=True), group=group, async_op=True).get_future().then(again)
        assert same_bytes(chained.wait(), tensors[0])
    assert same_bytes(torch.cat(tensors), exact_sum(rows.flatten(1), 1))
    assert works[5].is_completed() and works[5].result()[0] is tensors[5]


@each_path
def test_work_in_flight_among_delays_and_other_collectives(pool, device, path):
    pool.check(_in_flight, device, path)


def _traffic(group, sent):
    ranks, elements = group.size(), 1001
    to_all, gather = (mock.Mock(wraps=function) for function in (dist.all_to_all_single, agreement.all_gather))
    with (
        taking("stages"),
        mock.patch.object(stages, "PIECE", 8192),
        mock.patch.object(dist, "all_to_all_single", to_all),
    ):
        with mock.patch.object(stages, "all_gather", gather):
            collectives.start_all_reduce(torch.ones(elements), Operation("sum"), group, async_op=True).wait()
        to_each_peer = to_all.call_args.args[1].nbytes // ranks + gather.call_args.args[1].nbytes
    assert (to_all.call_count, gather.call_count) == (1, 1)
    # Each rank also gives 8 bytes to the all-gather that compares the calls.
    assert (to_each_peer + 8) * (ranks - 1) == sent


def test_the_model_of_traffic_describes_the_code(pool):
    model = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "distributed_model.py", "1001", "3"]
    _, ours = csv.DictReader(subprocess.check_output(model, text=True).splitlines())
    pool.check(_traffic, int(ours["sent"]), size=3)


def _returns_early(group):
    tensor = torch.ones(3)
    if group.rank():
        dist.barrier(group)
        all_reduce(tensor, group=group)
    else:
        work = all_reduce(tensor, group=group, async_op=True)
        with pytest.raises(TimeoutError, match="has not ended"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        dist.barrier(group)
        work.wait()
    return tensor.tolist()


def test_an_asynchronous_call_returns_before_the_others_join(pool):
    assert pool.run(_returns_early, size=2) == [[2, 2, 2]] * 2


def _mismatches(group, device, path):
    odd = group.rank() == 1
    with taking(path):
        for shape, dtype, op, told in [
            ((3000,), torch.float32, ReduceOp.SUM, r"\(sum\) of float32\[3000\]"),
            ((3, 2), torch.float32, ReduceOp.SUM, r"\(sum\) of float32\[3, 2\]"),
            ((2, 3), torch.float16, ReduceOp.SUM, r"\(sum\) of float16"),
            ((2, 3), torch.float32, ReduceOp.MAX, r"\(max\)"),
        ]:
            tensor = torch.ones(shape, dtype=dtype, device=device) if odd else torch.ones(2, 3, device=device)
            with pytest.raises(SamebitsError, match=rf"ranks 1, 3: .*float32\[2, 3\]; rank 2: all_reduce {told}"):
                all_reduce(tensor, op if odd else ReduceOp.SUM, group, async_op=True).wait()
            assert (tensor == 1).all()
        all_reduce(tensor, group=group)
    assert (tensor == 3).all()
    if device == "cpu":
        agreement.agree_on_device("alike", group, tensor.device, async_op=False)
        with pytest.raises(RuntimeError, match="the ranks made different calls"):
            agreement.agree_on_device(f"call {odd}", group, tensor.device, async_op=False)


@each_path
def test_a_mismatch_names_the_rank_and_leaves_the_group_usable(pool, device, path):
    pool.check(_mismatches, device, path, size=3)


def _after_a_false_start(group):
    """Two ranks have begun to swap their terms by the time they hear that the third's call differs."""
    rank, rows = group.rank(), values(group.size(), 30_001)
    for length in (40_000, 5, 0):
        tensor = torch.ones(length if rank == 1 else rows.size(1))
        with pytest.raises(SamebitsError, match="different calls"):
            all_reduce(tensor, group=group)
        assert (tensor == 1).all()
    all_reduce(tensor := rows[rank].clone(), group=group)
    assert same_bytes(tensor, exact_sum(rows, 1))


def test_messages_of_a_mismatched_call_reach_no_later_one(pool):
    pool.check(_after_a_false_start, size=3)


def _messages(group):
    all_reduce(torch.ones(1), group=group)
    ours, peers = background.worker_of(group).pipeline, group.size() - 1
    for tensor, each in ((torch.ones(1), 1), (torch.ones(3000), 3)):
        with mock.patch.object(ours, "_gloo", mock.Mock(wraps=ours._gloo, options=ours._gloo.options)) as gloo:
            all_reduce(tensor, group=group)
        assert gloo.send.call_count == gloo.recv.call_count == each * peers
    sent = [call.args[0][0].nbytes for call in gloo.send.call_args_list]
    assert sum(sent[peers:]) == 2 * tensor.nbytes * peers // group.size()


def test_a_rank_sends_a_rings_bytes_in_three_messages_to_each_peer(pool):
    pool.check(_messages, size=3)


def _bad_calls(group):
    x = torch.ones(4)
    for error, words, call in [
        (TypeError, "not a list", lambda: all_reduce([x], group=group)),
        (ValueError, "reduced by 'BAND'", lambda: all_reduce(x, ReduceOp.BAND, group)),
        (ValueError, "max of complex", lambda: all_reduce(x.cfloat(), ReduceOp.MAX, group)),
        (SamebitsError, "float8_e5m2", lambda: all_reduce(x.to(torch.float8_e5m2), group=group)),
        (SamebitsError, "on meta", lambda: all_reduce(x.to("meta"), group=group)),
        (ValueError, "expanded", lambda: all_reduce(x.expand(2, 4), group=group)),
        (ValueError, "exactly one", lambda: reduce(x, group=group)),
        (ValueError, "member 5 of 1", lambda: reduce(x, group=group, group_dst=5)),
        (ValueError, "4 elements for 1 outputs of 3", lambda: reduce_scatter_tensor(x[:3], x, group=group)),
        (ValueError, "output of torch.float64", lambda: reduce_scatter_tensor(x.double(), x, group=group)),
    ]:
        with pytest.raises(error, match=words):
            call()
    with dist._coalescing_manager(group), pytest.raises(SamebitsError, match="coalesced"):
        all_reduce(x, group=group)
    with pytest.warns(UserWarning, match="does not belong"):
        assert all_reduce(x, group=dist.GroupMember.NON_GROUP_MEMBER) is None


def test_bad_calls(pool):
    pool.check(_bad_calls, size=1)
    with pytest.raises(SamebitsError, match="init_process_group"):
        all_reduce(torch.ones(1))


def _abandoned(group, how):
    # A rank can be lost before the group's first reduction.
    dist.barrier(group)
    if how == "hangs":
        group = dist.new_group(timeout=timedelta(seconds=30))
        all_reduce(torch.ones(1), group=group)
        dist.barrier(group)
        group.set_timeout(timedelta(seconds=0.5))
    if group.rank() == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else None
    began = time.monotonic()
    with pytest.raises(dist.DistBackendError, match=r"float32\[100000\] failed on rank \d. Another rank has died"):
        all_reduce(torch.ones(100_000), group=group, async_op=True).wait()
    with pytest.raises(SamebitsError, match="an earlier call broke off"):
        all_reduce(torch.ones(1), group=group)
    return time.monotonic() - began < 20


@pytest.mark.parametrize("how", ["dies", "hangs"])
def test_a_lost_rank_ends_in_an_error(how):
    with Pool(3) as ranks:
        assert ranks.run(_abandoned, how) == [True, DIED if how == "dies" else None, True]


def _streams(group):
    """A result read too early, or a freed input, would show: the stream before the call is kept busy."""
    rows, other = values(1, 1_000_003)[0].cuda(), torch.cuda.Stream()
    # The first round loads kernels, which may wait for the GPU.
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda._sleep(1_000_000_000)
        tensor, out = rows * 2, torch.zeros_like(rows)
        works = [all_reduce(tensor, group=group, async_op=True)]
        works.append(reduce_scatter_tensor(out, rows * 3, group=group, async_op=True))
        overwriting = [torch.zeros_like(rows) for _ in range(4)]
        with torch.cuda.stream(other):
            assert all(work.wait() for work in works)
            seen = tensor.clone(), out.clone()
        host_was_ahead = not works[0].is_completed()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        assert torch.equal(seen[0], rows * 2) and torch.equal(seen[1], rows * 3)
        assert works[0].is_completed() and not any(map(torch.any, overwriting))
    assert host_was_ahead


@pytest.mark.gpu
def test_nccl_with_one_rank():
    with Pool(1, "nccl") as alone:
        for function in (_exact, _layouts, _in_flight):
            alone.check(function, "cuda", "stages")
        alone.check(_other_ops, "cuda")
        alone.check(_streams)
