"""Time and memory of `samebits diff` on long traces: python benchmarks/diffing.py [MILLIONS_OF_OPS ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samebits.formats.trace import frames

RECORD = """
import sys, torch, samebits
torch.manual_seed(0)
net = torch.nn.TransformerEncoderLayer(8, 2, 16)
optimizer = torch.optim.Adam(net.parameters())
with samebits.record(sys.argv[1]):
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.randn(4, 2, 8)).square().sum().backward()
        optimizer.step()
"""
# A new shape in each turn, and a log line that the two runs reach in other turns.
UNEVEN = """
import sys, torch, samebits
for run in 0, 1:
    with samebits.record(f"{sys.argv[1]}/{run}"):
        for turn in range(int(sys.argv[2])):
            x = torch.ones(turn + 1).sum()
            if turn % 2 == run:
                x.neg()
        x.item()
"""


def measure(kind, ops, a, b):
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "samebits", "diff", a, b], stdout=subprocess.PIPE, text=True)
    verdict = child.stdout.read().split()[0].rstrip(":")
    usage = os.wait4(child.pid, 0)[2]
    seconds, peak = time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{kind},{ops},{seconds:.1f},{peak:.0f},{a.stat().st_size / 1e6:.0f},{verdict}", flush=True)


def lengthen(source, target, ops, last_bit):
    """Repeat a real trace's last step until it has that many ops, and maybe flip its very last bit."""
    *steps, end = frames.read(source)
    steps = [step for step in steps if step.forms]
    last = steps[-1]
    forms, digests = list(last.forms), list(last.digests)
    count = len(steps) + ops // len(forms)
    with target.open("wb") as file:
        file.write(frames.HEADER)
        file.writelines(frames.encode(step.facts, list(step.forms), list(step.digests)) for step in steps)
        for number in range(len(steps), count):
            digests[-1] ^= last_bit and number == count - 1
            file.write(frames.encode({"step": number, "ends_step": True}, forms, digests))
        file.write(frames.encode(end.facts | {"step": count}, [], []))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[1, 10])
    options = parser.parse_args()
    print("kind,ops,seconds,peak_mb,trace_mb,verdict")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", RECORD, folder], check=True)
        a, b = Path(folder, "a.stream"), Path(folder, "b.stream")
        for ops in (int(millions * 1e6) for millions in options.millions):
            for target in (a, b):
                lengthen(Path(folder, "rank0.stream"), target, ops, target is b)
            measure("steps", ops, a, b)
        for turns in (12_000, 120_000):
            subprocess.run([sys.executable, "-c", UNEVEN, f"{folder}/{turns}", str(turns)], check=True)
            measure("uneven", turns * 5 // 2, *(Path(folder, f"{turns}/{run}/rank0.stream") for run in (0, 1)))


if __name__ == "__main__":
    main()
