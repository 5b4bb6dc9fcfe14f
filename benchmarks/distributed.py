"""Times our reductions against stock PyTorch's, in turn within one run, and prints CSV.

python benchmarks/distributed.py          # gloo on loopback: all-reduce, a DDP step and an accumulated step
python benchmarks/distributed.py --gpu    # the local sum against a copy, and NCCL with one rank
"""

import argparse
import copy
import csv
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samebits import distributed
from samebits.distributed import native
from samebits.runtime import usage

FIELDS = ("workload", "ranks", "stock_ms", "samebits_ms", "ratio", "ratio_q1", "ratio_q3", "target", "machine", "torch")


def compare(workload, ranks, stock, ours, timer, seconds, target, machine):
    """The median and quartiles of the ratios of neighbouring calls, which a busy spell slows alike."""
    stock(), ours()
    pairs = []
    # All ranks get the same times, and so stop together.
    while len(pairs) < 3 or (len(pairs) < 200 and sum(map(sum, pairs)) < seconds):
        pairs.append((timer(stock), timer(ours)) if len(pairs) % 2 else (timer(ours), timer(stock))[::-1])
    times = [f"{statistics.median(each) * 1e3:.3f}" for each in zip(*pairs, strict=True)]
    low, middle, high = (f"{ratio:.2f}" for ratio in statistics.quantiles([b / a for a, b in pairs], n=4))
    if not dist.is_initialized() or dist.get_rank() == 0:
        row = workload, ranks, *times, middle, low, high, target, machine, torch.__version__
        csv.writer(sys.stdout, lineterminator="\n").writerow(row)
        sys.stdout.flush()


def slowest_rank(call):
    dist.barrier()
    began = time.perf_counter()
    call()
    taken = torch.tensor(time.perf_counter() - began, dtype=torch.float64)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken)


def on_cpu(rank, ranks, store, options):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    machine = f"{len(os.sched_getaffinity(0))} CPU cores"
    sizes = [(megabytes, torch.float32) for megabytes in options.megabytes] + [
        (16, torch.bfloat16),
        (16, torch.float64),
    ]
    for megabytes, dtype in sizes:
        values = torch.randn((1 << 20) // dtype.itemsize, dtype=dtype).repeat(megabytes)
        tensor = values.clone()

        def timer(call, tensor=tensor, values=values):
            tensor.copy_(values)
            return slowest_rank(call)

        stock, ours = partial(dist.all_reduce, tensor), partial(distributed.all_reduce, tensor)
        name = f"all_reduce {megabytes} MB {str(dtype).removeprefix('torch.')}"
        compare(name, ranks, stock, ours, timer, max(megabytes / 100, 0.4) * options.longer, 1.25, machine)
    if None in native.built.values() and rank == 0:
        print("The C kernel could not be built: these sums ran in plain torch.", file=sys.stderr)
    scalar = torch.zeros(())
    stock, ours = partial(dist.all_reduce, scalar), partial(distributed.all_reduce, scalar)
    compare("all_reduce of a scalar", ranks, stock, ours, slowest_rank, 0.1 * options.longer, "", machine)

    layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), torch.randn(4, 64, 384)
    stock, ours = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    distributed.register(ours)
    before = usage.ran()["all_reduce"]
    steps = stepper(stock, batch), stepper(ours, batch)
    compare("DDP step", ranks, *steps, slowest_rank, 3.5 * options.longer, 1.1, machine)
    assert usage.ran()["all_reduce"] > before
    steps = stepper(stock, batch, 2), accumulating(model, batch, 2 * ranks)
    compare("step of 2 micro-batches a rank", ranks, *steps, slowest_rank, 1.5 * options.longer, "", machine)
    dist.destroy_process_group()


def loss_of(model, batch):
    return (model(batch) - batch.roll(1, 1)).square().mean()


def stepper(model, batch, micro_batches=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        for left in reversed(range(micro_batches)):
            with model.no_sync() if left else nullcontext():
                (loss_of(model, batch) / micro_batches).backward()
        optimizer.step()

    return step


def accumulating(model, batch, micro_batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    accumulator = distributed.GradientAccumulator(model, micro_batches, seed=0)

    def step():
        accumulator.backward(partial(loss_of, model), iter([batch] * micro_batches), step=0)
        optimizer.step()

    return step


def gpu_seconds(call, repeats=10):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for _ in range(repeats):
        call()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1e3 / repeats


def on_gpu(store, longer):
    from samebits.ops._core.kernels.columns import column_sum

    machine = torch.cuda.get_device_name()
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        for terms in (8, 64):
            rows = torch.randn(terms, (1 << 30) // dtype.itemsize // terms, dtype=dtype, device="cuda")
            out = torch.empty_like(rows[0])
            # A copy that reads and writes as many bytes in all. 70% of its bandwidth is 1.43 times its time.
            source, target = torch.zeros(2, (rows.numel() + out.numel()) // 2, dtype=dtype, device="cuda")
            for name, divisor in (("sum", 1), ("mean", terms)):
                name = f"local {name} of {terms} {str(dtype).removeprefix('torch.')} against a copy"
                calls = partial(target.copy_, source), partial(column_sum, out, rows, divisor)
                compare(name, 1, *calls, gpu_seconds, 0.02 * longer, "" if dtype == torch.float64 else 1.43, machine)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=0, world_size=1)
    for megabytes in (1, 256):
        tensor = torch.randn(megabytes << 18, device="cuda")
        calls = partial(dist.all_reduce, tensor), partial(distributed.all_reduce, tensor)
        compare(f"NCCL all_reduce {megabytes} MB float32", 1, *calls, gpu_seconds, 0.02 * longer, "", machine)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument("--longer", type=float, default=1, help="time each row for this many times as long")
    options = parser.parse_args()
    print(",".join(FIELDS), flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        if options.gpu:
            on_gpu(f"{folder}/store", options.longer)
        for ranks in () if options.gpu else options.ranks:
            # Forked ranks need not import these again.
            import_module("torch._dynamo")
            mp.start_processes(on_cpu, (ranks, f"{folder}/store{ranks}", options), ranks, start_method="fork")
