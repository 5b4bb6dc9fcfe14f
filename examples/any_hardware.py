"""Trains a small transformer on several machines: as PyTorch comes, and under `samebits run --across hardware`.

Variables make this machine act as other CPUs. A GPU takes part if there is one. With --train, this is the training.
"""

import hashlib
import os
import subprocess
import sys

import torch
from torch import nn

LAUNCHERS = {"plain": [], "across hardware": ["-m", "samebits", "run", "--across", "hardware"]}
_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"}
MACHINES = {
    "this CPU, 2 threads": _CPU | {"OMP_NUM_THREADS": "2"},
    "no AVX, 1 thread": _CPU | {"OMP_NUM_THREADS": "1", "ATEN_CPU_CAPABILITY": "default"},
}


def train() -> None:
    """Ordinary PyTorch, which knows nothing of samebits. It learns to reverse eight digits."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(80, 32), layer, nn.Linear(32, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    places = 10 * torch.arange(8, device=device)
    for _ in range(100):
        digits = torch.randint(10, (32, 8), device=device)
        loss = nn.functional.cross_entropy(model(digits + places).flatten(0, 1), digits.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    print(f"{hashlib.sha256(weights).hexdigest()[:16]} (loss {loss.item():.3f})")


def main() -> int:
    machines = MACHINES | ({torch.cuda.get_device_name(): {}} if torch.cuda.is_available() else {})
    width = max(map(len, machines)) + 2
    print("\nA transformer's weights (SHA-256) after 100 steps from one seed. The first run builds its kernels.\n")
    distinct = {}
    for name, launcher in LAUNCHERS.items():
        results = set()
        for machine, variables in machines.items():
            command = [sys.executable, *launcher, __file__, "--train"]
            child = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
            if child.returncode:
                print(f"The run on {machine} failed with status {child.returncode}.", file=sys.stderr)
                return 2
            print(f"{name:17}{machine:{width}}{child.stdout.strip()}", flush=True)
            results.add(child.stdout)
        distinct[name] = len(results)
    print(f"\nDistinct results: {distinct['plain']} without samebits, and {distinct['across hardware']} with it.")
    return int(distinct["across hardware"] != 1)


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] == ["--train"] else main())
