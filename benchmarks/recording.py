"""What recording costs, beside PyTorch's DebugMode: python benchmarks/recording.py [--csv FILE] [NAME ...]"""

import argparse
import csv
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec

import torch
from torch import nn
from torch.utils._debug_mode import DebugMode

import samebits
from samebits.tools.record.hashing import Hasher


def tiny_mlp():
    net, x, y = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(8, 16), torch.randn(8, 1)
    return net, lambda: nn.functional.mse_loss(net(x), y), 200


def cpu_transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    net = nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 2), nn.Linear(256, 1000))
    tokens = torch.randint(1000, (8, 128))
    return net, lambda: nn.functional.cross_entropy(net(tokens).flatten(0, 1), tokens.flatten()), 4


def llama():
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=32000, num_hidden_layers=4, **sizes)
    with torch.device("cuda"):
        net = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = (32000 ** torch.rand(4, 4096)).long().sub(1).clamp(0, 31999)
    return net, lambda: net(tokens, labels=tokens, use_cache=False).loss, 5


MODELS = {"tiny MLP": tiny_mlp, "CPU transformer": cpu_transformer, "Llama": llama}


@contextmanager
def debug_mode():
    with DebugMode(), DebugMode.log_tensor_hashes(hash_inputs=True):
        yield


def wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def step_times(build, folder, rounds):
    """Milliseconds a step for each variant. A round times each in turn, after a step that writes the trace's tables."""
    net, loss, steps = build()
    # The cheapest optimizer, which hides the least of the cost.
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)

    def train(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        wait()

    variants = {
        "plain": nullcontext,
        "step level": lambda: samebits.record(tempfile.mkdtemp(dir=folder), level="step"),
        "step level with snapshots armed": lambda: samebits.record(
            tempfile.mkdtemp(dir=folder), level="step", snapshot="nonfinite,spike"
        ),
        "op level": lambda: samebits.record(tempfile.mkdtemp(dir=folder)),
        "DebugMode": debug_mode,
    }
    times = {name: [] for name in variants}
    train(2)
    for _ in range(rounds):
        for name, context in variants.items():
            with context():
                # Snapshots learn the model in its first steps.
                train(9 if "snapshots" in name else 1)
                began = time.perf_counter()
                train(steps)
                times[name].append((time.perf_counter() - began) * 1e3 / steps)
    return {name: statistics.median(each) for name, each in times.items()}


def digest_times():
    """Milliseconds to hash 1 GiB, and to read it as a sum does."""
    x, hasher, times = torch.rand(2**28, device="cuda"), Hasher(), {}
    for name, call in {"plain": x.sum, "digest": lambda: hasher.values(x)}.items():
        call()
        wait()
        began = time.perf_counter()
        for _ in range(50):
            call()
        wait()
        times[name] = (time.perf_counter() - began) * 1e3 / 50
    return times


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)} and 1 GiB; by default all that can run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--csv", type=argparse.FileType("w"), default=sys.stdout)
    options = parser.parse_args()
    possible = ["tiny MLP", "CPU transformer"]
    if gpu:
        possible += ["Llama", "1 GiB"] if find_spec("transformers") else ["1 GiB"]
    for name in options.names:
        if name not in possible:
            parser.error(f"can't run {name!r} here; choose from {', '.join(possible)}")
    table = csv.writer(options.csv, lineterminator="\n")
    table.writerow(["workload", "variant", "ms", "ratio", "device", "torch"])
    for name in options.names or possible:
        with tempfile.TemporaryDirectory() as folder:
            times = step_times(MODELS[name], folder, options.rounds) if name in MODELS else digest_times()
        device = (
            torch.cuda.get_device_name() if name in ("Llama", "1 GiB") else f"{torch.get_num_threads()} CPU threads"
        )
        for variant, ms in times.items():
            table.writerow([name, variant, f"{ms:.4g}", f"{ms / times['plain']:.3f}", device, torch.__version__])
        options.csv.flush()


if __name__ == "__main__":
    main()
