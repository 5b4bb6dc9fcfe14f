"""Whole trainings in plain torch, which end in the same bits on every device under `across="hardware"`.

They run in child processes, since the level's overrides would slow the caller's ops for good.
`python -m samebits.tools.doctor.trainings cpu` prints their digests.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from samebits.errors import SamebitsError
from samebits.mode.scope import reproducible
from samebits.tools.record.digesting import digest

# They change only with the numerics version. These were made on a CPU.
DIGESTS = {
    "convolutions": "3f2e942084126f7bfd039e2f9f5a3916",
    "transformer": "cfc9d65a1ae229ca74bc30442dcbc106",
    "graph and LSTM": "266e5fbf7cdf5375016b1d0e74e45ec5",
}
_EPOCHS, _SAMPLES, _ROWS, _CLASSES, _WIDTH = 5, 32, 8, 16, 32


def _convolutions() -> nn.Module:
    block = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), *block, nn.Flatten(), nn.Dropout(), nn.Linear(256, _CLASSES))


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(64, _WIDTH), layer, nn.Flatten(), nn.Linear(16 * _WIDTH, _CLASSES))


class _GraphAndLstm(nn.Module):
    """Passes messages between the places of a sequence, and then reads it in order."""

    def __init__(self) -> None:
        super().__init__()
        self.edges = nn.Buffer(torch.randint(8, (2, 64)))
        self.message = nn.Linear(_WIDTH, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _CLASSES, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        senders, receivers = self.edges
        states: Tensor = self.lstm(x.index_add(1, receivers, self.message(x).index_select(1, senders)))[0]
        return states.mean(1)


class _Recipe(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, lr=0.003)
    autocast: bool = False


_SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
_RECIPES = {
    "convolutions": _Recipe(_convolutions, partial(torch.randn, _SAMPLES, 16, 8, 8), _SGD),
    "transformer": _Recipe(_transformer, partial(torch.randint, 64, (_SAMPLES, 16)), autocast=True),
    "graph and LSTM": _Recipe(_GraphAndLstm, partial(torch.randn, _SAMPLES, 8, _WIDTH)),
}


def train(name: str, device: torch.device) -> str:
    """The digest of the weights after 20 steps. It leaves the level to its caller."""
    recipe = _RECIPES[name]
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(recipe.inputs(), torch.randint(_CLASSES, (_SAMPLES,))), _ROWS, shuffle=True)
    model = recipe.model().to(device)
    optimizer = recipe.optimizer(model.parameters())
    for _ in range(_EPOCHS):
        for inputs, labels in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=recipe.autocast):
                loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return digest(list(model.state_dict().values()))


def devices() -> dict[str, str]:
    """By name: the CPU, and one NVIDIA GPU of each model, which is the current one if it can be."""
    if not torch.cuda.is_available() or torch.version.hip:
        return {"the CPU": "cpu"}
    indices = [*range(torch.cuda.device_count()), torch.cuda.current_device()]
    return {"the CPU": "cpu"} | {torch.cuda.get_device_name(index): f"cuda:{index}" for index in indices}


def digests_on(device: str) -> dict[str, str]:
    if device == "cpu":
        return _in_a_child(device)
    # Side by side, since compiling Triton's kernels is most of their time.
    with ThreadPoolExecutor(len(DIGESTS)) as pool:
        jobs = {name: pool.submit(_in_a_child, device, name) for name in DIGESTS}
    # A GPU may have room for one process only.
    return {name: (_in_a_child(device, name) if job.exception() else job.result())[name] for name, job in jobs.items()}


def _in_a_child(*arguments: str) -> dict[str, str]:
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise SamebitsError(f"The training on {arguments[0]} failed: {last}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    # The tensors are too small to gain from more threads.
    with reproducible(across="hardware", threads=2):
        print(json.dumps({name: train(name, torch.device(sys.argv[1])) for name in sys.argv[2:] or DIGESTS}))
