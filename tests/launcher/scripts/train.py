"""Trains with every fault that seeding can't fix, and prints what it drew and learnt."""

import json
import random
import sys
import warnings

import numpy as np

random.seed(123)
np.random.seed(123)

import torch  # noqa: E402


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if "--unpool" in sys.argv:
            native = sys.modules["samebits.ops._core.native"].native  # as for an op that we don't serve
            native(torch.nn.functional.max_unpool1d, torch.ones(1, 1, 2), torch.zeros(1, 1, 2).long(), 2)
        return np.random.default_rng().random(), float(torch.are_deterministic_algorithms_enabled())


def main():
    shown = {"own": [random.random(), np.random.rand()], "seed": torch.initial_seed()}
    torch.backends.cudnn.benchmark = True
    shown["benchmark"] = torch.backends.cudnn.benchmark
    warnings.simplefilter("ignore")
    shown["settings"] = [
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.backends.cpu.get_cpu_capability(),
    ]
    samples = []
    for method, workers in [("fork", 2), ("fork", 2), ("spawn", 1)][: 3 if "--spawn" in sys.argv else 2]:
        samples += torch.utils.data.DataLoader(Augmented(), None, num_workers=workers, multiprocessing_context=method)
    shown["samples"], shown["workers_in_mode"] = [x for x, _ in samples], all(flag for _, flag in samples)
    shown["vocabulary"] = list({f"word{i}" for i in range(20)})
    model = torch.nn.Linear(4, 1)
    model(torch.tensor(shown["samples"]).view(-1, 4)).square().sum().backward()
    shown["gradient"] = model.weight.grad.tolist()
    shown["fresh"] = [torch.seed(), torch.seed(), torch.Generator().seed(), torch.rand(1).item()]
    print(json.dumps(shown))


if __name__ == "__main__":
    main()
