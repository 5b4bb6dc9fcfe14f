"""python faults.py NAME runs a small training with one fault. A comment marks the line that a check should name.

Most train with no optimizer, whose import of the compiler would double the time of each run.
"""

import concurrent.futures as futures
import ctypes
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import samebits


def train(batches, model=None):
    model = model or nn.Linear(4, 1)
    for batch in batches:
        model(batch).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        model.zero_grad()
        samebits.mark_step(model)


def rows(count=6):
    return [torch.randn(3, 4) for _ in range(count)]


def noise():
    """By a route that no check can see, so that it stands for timing."""
    with open("/dev/urandom", "rb") as source:
        return int.from_bytes(source.read(3))


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        x = np.full(4, index / 24, np.float32)
        if index == 13:
            x += np.random.default_rng().random(4, np.float32)  # unseeded_in_worker
        return x


def unseeded_in_worker():
    bystander = random.Random()
    train(DataLoader(Jittered(), batch_size=4, num_workers=2))
    bystander.random()


def two_unseeded():
    scale = random.Random().random()  # two_unseeded
    shift = np.random.RandomState().rand()  # two_unseeded
    random.Random().random()
    train([torch.tensor([[scale + shift] * 4])])


def seed_from_the_clock():
    torch.manual_seed(time.time_ns() % 2**32)  # seed_from_the_clock
    train(rows())


def shared_generator():
    def augment():
        for _ in range(noise() % 5000):
            torch.rand(())  # shared_generator

    thread = threading.Thread(target=augment)
    thread.start()
    thread.join()
    train(rows())


def set_of_strings():
    labels = {f"class {number}" for number in range(30)}
    ids = {label: number for number, label in enumerate(labels)}  # set_of_strings
    train([torch.tensor([[ids[f"class {n + k}"] / 30 for k in range(4)]]) for n in range(6)])


class Shard:
    def __init__(self, number):
        self.number = number


def set_of_objects():
    spare = [Shard(0) for _ in range(noise() % 999)]
    shards = {Shard(number) for number in range(40)}
    order = [shard.number for shard in shards]  # set_of_objects
    train([torch.tensor(order).view(10, 4) / 40])
    return spare


def completion_order():
    def load(number):
        time.sleep(noise() % 30 / 1000)
        return np.full(4, number / 16, np.float32)

    with futures.ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(load, number) for number in range(16)]
        data = np.stack([job.result() for job in futures.as_completed(jobs)])  # completion_order
    train(torch.from_numpy(data).split(4))


def shared_list():
    data = []

    def load(number):
        time.sleep(noise() % 30 / 1000)
        data.append([number / 8] * 4)  # shared_list

    loaders = [threading.Thread(target=load, args=(number,)) for number in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for loader in loaders:
            action(loader)
    train(torch.tensor(data).split(2))


def popped_set():
    names = {f"shard {number:02}" for number in range(24)}
    order = [int(names.pop()[-2:]) for _ in range(24)]  # popped_set
    train(torch.tensor(order).view(6, 4) / 24)
    # Which must not leave the trace cut short.
    os._exit(0)


def listing():
    names = [path.name for path in Path(__file__).parents[3].joinpath("src", "samebits").iterdir()]  # listing
    train([torch.tensor([[len(name) / 9] * 4]) for name in names if name.endswith(".py")])


def soil():
    """Leave other bytes in each run's freed memory."""
    return [np.full(size, noise(), np.float32).sum() for size in (200,) * 8 + (20_000,) * 3]


def numpy_empty():
    soil()
    buffer = np.empty((50, 4), np.float32)  # numpy_empty
    buffer[:25] = 1
    train([torch.from_numpy(buffer)])


def torch_empty():
    soil()
    buffer = torch.empty(2000, 4)  # torch_empty
    buffer[:25] = 1
    train([buffer])


def hidden_write():
    x = torch.zeros(4096, 4)
    ctypes.memmove(x.data_ptr(), np.float32(noise() / 2**24).tobytes(), 4)  # hidden_write
    train([x * 2])


def branch():
    (x,) = rows(1)
    if os.path.islink("flag"):  # branch
        os.unlink("flag")
        x = x.sin()
    else:
        os.symlink("nowhere", "flag")
        x = x.cos().abs()
    train([x])


def changing_data():
    batches = rows()
    batches[3] = torch.from_numpy(np.full((3, 4), noise() / 2**24, np.float32))  # changing_data
    train(batches)


def system_random():
    order = list(range(24))
    random.SystemRandom().shuffle(order)  # system_random
    train(torch.tensor(order).view(6, 4) / 24)


def set_in_a_library():
    names = json.JSONEncoder(default=list).encode({f"{number:02}" for number in range(24)})
    train(torch.tensor(list(names.encode()[:96])).view(6, 4, 4) / 99)  # set_in_a_library


def varying_op():
    @torch.library.custom_op("faults::shaky", mutates_args=())
    def shaky(x: torch.Tensor) -> torch.Tensor:
        return x + noise() / 2**24

    train([shaky(x) for x in rows()])  # varying_op


def leftover():
    model = nn.Linear(4, 1)
    if os.path.exists("last.pt"):
        model.load_state_dict(torch.load("last.pt"))  # leftover
    train(rows(), model)
    torch.save(model.state_dict(), "last.pt")


def cached():
    if not os.path.exists("cache.npy"):
        np.save("cache.npy", np.random.default_rng().random((3, 4), np.float32))  # cached
    train([torch.from_numpy(np.load("cache.npy"))])


def threads():
    x = torch.randn(200_003)
    train([torch.stack([x[start:].sum() for start in range(12)]).view(3, 4) / 1000])  # threads


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(4)  # workers


def workers():
    train(DataLoader(Augmented(), batch_size=4))


def late():
    rng = np.random.default_rng()  # late
    train(x + rng.random() * (step == 40) for step, x in enumerate(rows(100)))


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
