"""Trains a graph network four times, each in its own process: twice as PyTorch comes, and twice under samebits.

All four runs have the same seed, data and code. The data is "Optical Recognition of Handwritten Digits" (E. Alpaydin
and C. Kaynak, 1998; UCI Machine Learning Repository) as scikit-learn ships it: 1,797 images of 8x8 pixels. Each image
is a node, joined to the images most like it.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec

SEED = 0
NEIGHBOURS = 10
LABELLED_EVERY = 5
WARM_UP_STEPS = 3

FAULTS = {
    "cuda": "On a GPU, messages and their gradients are summed by atomic adds, in whatever order the threads arrive.",
    "cpu": "On a CPU, the backward of z[edges] has several threads add into the same rows, in no fixed order.",
}


def load_graph(device: str):
    import torch
    from sklearn.datasets import load_digits
    from torch_geometric.data import Data
    from torch_geometric.utils import to_undirected

    pixels, digits = (torch.from_numpy(array) for array in load_digits(return_X_y=True))
    # Pixels are small integers, so distances are exact and every run builds the same graph.
    nearest = torch.cdist(pixels, pixels).fill_diagonal_(torch.inf).argsort(dim=1, stable=True)[:, :NEIGHBOURS]
    nodes = torch.arange(len(pixels))
    edges = to_undirected(torch.stack([nearest.flatten(), nodes.repeat_interleave(NEIGHBOURS)]))
    labelled = nodes % LABELLED_EVERY == 0
    graph = Data(x=pixels.float() / 16, y=digits.long(), edge_index=edges, train=nodes[labelled], test=nodes[~labelled])
    return graph.to(device)


def train(graph, steps: int):
    """Ordinary PyTorch Geometric code, seeded in the usual way. It knows nothing of samebits."""
    import torch
    from torch.nn.functional import cross_entropy
    from torch_geometric.nn import GCN

    torch.manual_seed(SEED)
    model = GCN(64, 32, num_layers=2, out_channels=10, dropout=0.2).to(graph.x.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    senders, receivers = graph.edge_index
    for _ in range(steps):
        optimizer.zero_grad()
        z = model(graph.x, graph.edge_index)
        disagreement = (z[senders] - z[receivers]).square().mean()  # Neighbours should get like scores.
        (cross_entropy(z[graph.train], graph.y[graph.train]) + 0.05 * disagreement).backward()
        optimizer.step()
    return model.eval()


def one_run(variant: str, device: str | None, steps: int) -> dict:
    import torch

    import samebits

    # PyTorch Geometric 2.8 needs this name, which torch 2.16 dropped.
    vars(torch.jit).setdefault("script", lambda code: code)

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda was given but PyTorch sees no GPU; leave the option out")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(min(max(torch.get_num_threads(), 2), 4))  # A race takes two; this model can't use many.

    def clock() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    with samebits.reproducible(SEED) if variant == "samebits" else nullcontext():
        graph = load_graph(device)
        began = clock()
        train(graph, WARM_UP_STEPS)  # Loads and compiles kernels; the model is thrown away.
        warm = clock()
        model = train(graph, steps)
        done = clock()
        correct = model(graph.x, graph.edge_index).argmax(1) == graph.y

    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    return {
        "device": device,
        "hardware": torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads",
        "graph": f"{graph.num_nodes:,} handwritten digits joined by {graph.num_edges:,} edges",
        "digest": hashlib.sha256(weights).hexdigest()[:16],
        "accuracy": correct[graph.test].double().mean().item(),
        "warm_up": warm - began,
        "training": done - warm,
    }


def run_in_processes(variants: list[str]) -> Iterator[tuple[str, dict]]:
    """One after another, so that they don't compete for the machine."""
    # Threads that spin while they wait make times erratic on a machine that is busy or has few cores.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    with tempfile.TemporaryDirectory() as cache:
        # Or each process compiles all of torch's Python anew.
        if sys.dont_write_bytecode and not os.path.exists(find_spec("torch").cached):
            environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for variant in variants:
            command = [sys.executable, __file__, *sys.argv[1:], "--one-run", variant]
            child = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
            if child.returncode:
                print(f"The {variant} run failed with status {child.returncode}.", file=sys.stderr)
                sys.exit(2)
            yield variant, json.loads(child.stdout.splitlines()[-1])


def conclude(plain: list[dict], ours: list[dict]) -> int:
    """Says what the runs show, and returns the exit status."""
    if plain[0]["digest"] != plain[1]["digest"]:
        print(f"Without samebits: DIFFERENT weights from the same seed.\n  {FAULTS[plain[0]['device']]}")
    else:
        print("Without samebits: the same weights this time. The fault is a race, and it did not show in these runs.")
    if ours[0]["digest"] != ours[1]["digest"]:
        print("With samebits: DIFFERENT weights. That is a bug in samebits; please report it with this output.")
        return 1
    ratio = min(run["training"] for run in ours) / min(run["training"] for run in plain)
    print(f"With samebits: the same weights, bit for bit, in {ratio:.2f}x the training time (best run of each).")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default the GPU, where there is one")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--one-run", choices=["plain", "samebits"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; give at least 1")
    if missing := [name for name in ("samebits", "torch_geometric", "sklearn") if find_spec(name) is None]:
        parser.error(f"can't import {', '.join(missing)}; use `make demo`, or pip install -e '.[demo]'")
    if options.one_run:
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # PyG calls it on import.
        print(json.dumps(one_run(options.one_run, options.device, options.steps)))
        return 0

    runs: dict[str, list[dict]] = {"plain": [], "samebits": []}
    for variant, run in run_in_processes([*runs] * 2):
        if not runs["plain"]:
            print(f"A GCN on {run['graph']}: {options.steps} steps from seed {SEED} on {run['hardware']}.")
            print("Data: Alpaydin and Kaynak's UCI digits, from scikit-learn.\n")
            print(f"{'process':12}{'weights (SHA-256)':19}{'test accuracy':>13}{'warm-up':>10}{'training':>10}")
        runs[variant].append(run)
        name, times = f"{variant} {len(runs[variant])}", f"{run['warm_up']:8.2f} s{run['training']:8.2f} s"
        print(f"{name:12}{run['digest']:19}{run['accuracy']:13.1%}{times}", flush=True)
    print()
    return conclude(runs["plain"], runs["samebits"])


if __name__ == "__main__":
    sys.exit(main())
