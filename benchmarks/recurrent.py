"""Times the gated delta rule and Mamba-2's scan beside flash-linear-attention, and prints CSV. It needs a GPU.

    python benchmarks/recurrent.py [--configs 3] [--seconds 120]

Each library runs each op in a process of its own, which is stopped after `--seconds`. flash-linear-attention has no
Mamba-2 scan, so its `chunk_simple_gla` stands in, with the time step, the skip and the repeating of heads in torch.
Its full autotuning takes minutes. `--configs N` leaves each of its kernels N configurations, which may cost it some
speed; 0 leaves them all. `difference` is that of its output from ours, as a share of the largest value.
"""

import argparse
import csv
import subprocess
import sys
from importlib.util import find_spec

import torch
from torch.nn import functional

from samebits.ops._core.draws import RandomDraw
from samebits.ops.sequence.samples import delta_layer, mamba_layer

LAYERS = {"gated_delta_rule": delta_layer, "mamba2_scan": mamba_layer}
COLUMNS = ["op", "batch x time", "library", "pass", "ms", "peak MiB", "difference", "note"]


def fla_delta(q, k, v, g, beta):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def fla_mamba(x, dt, A, B, C, D, bias):
    from fla.ops.simple_gla import chunk_simple_gla

    step = functional.softplus(dt.float() + bias)
    q, k = (y.repeat_interleave(x.size(2) // y.size(2), 2) for y in (C, B))
    return chunk_simple_gla(q, k, x * step.to(x.dtype)[..., None], step * A, scale=1.0)[0] + D[:, None] * x


RIVAL = {"gated_delta_rule": fla_delta, "mamba2_scan": fla_mamba}


def limit_autotuning(most):
    """Keeps the configurations nearest to 4 warps and 3 stages, with tiles nearest to 64."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def distance(config):
        tiles = sum(abs(size.bit_length() - 7) for size in config.kwargs.values() if isinstance(size, int))
        return abs(config.num_warps - 4) / 2 + abs(config.num_stages - 3) + tiles

    Autotuner.prune_configs = lambda self, *args: sorted(prune(self, *args), key=distance)[:most]


def measure(call):
    from triton.testing import do_bench

    call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call()
    peak = (torch.cuda.max_memory_allocated() - held) / 2**20
    return [f"{do_bench(call, return_mode='median'):.3f}", f"{peak:.0f}"]


def rows(op, library, batch):
    torch.manual_seed(0)
    call = LAYERS[op](RandomDraw(device="cuda"), batch, plain=False)
    inputs, fn, ours = call.args, call.fn if library == "samebits" else RIVAL[op], torch.no_grad()(call.fn)
    forward, start = torch.no_grad()(fn), [op, "x".join(map(str, inputs[0].shape[:2])), library]
    figures = measure(lambda: forward(*inputs))
    expected = ours(*inputs)
    difference = (forward(*inputs) - expected).abs().max() / expected.abs().max()
    yield [*start, "forward", *figures, f"{difference:.1e}", ""]
    try:
        yield [*start, "both", *measure(lambda: torch.autograd.grad(fn(*inputs), inputs, call.upstream)), "", ""]
    except RuntimeError as error:  # It refuses its backward on Hopper with some releases of Triton.
        yield [*start, "both", "", "", "", str(error).splitlines()[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", type=int, default=3, help="for each of the rival's kernels; 0 for all")
    parser.add_argument("--seconds", type=float, default=120, help="for each library and op")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4], help="sequences of 4096 tokens")
    parser.add_argument("--only", nargs=2, metavar=("OP", "LIBRARY"), help="run one, in this process")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU")
    sys.stdout.reconfigure(line_buffering=True)
    write = csv.writer(sys.stdout, lineterminator="\n")
    if args.only:
        if args.configs:
            limit_autotuning(args.configs)
        write.writerows(row for batch in args.batch for row in rows(*args.only, batch))
        return

    print(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}, --configs {args.configs}")
    write.writerow(COLUMNS)
    for op in LAYERS:
        for library in ("samebits", "fla"):
            note = None if find_spec(library) else "not installed"
            try:
                command = [sys.executable, *sys.argv, "--only", op, library]
                if not note and subprocess.run(command, timeout=args.seconds).returncode:
                    note = "failed"
            except subprocess.TimeoutExpired:
                note = f"stopped after {args.seconds:g} s"
            if note:
                write.writerow([op, "", library, *[""] * 4, note])


if __name__ == "__main__":
    main()
