"""python faults.py NAME runs a small training with one fault. A comment marks the line that a check should name.

With `fixed` after the name, it follows the advice that the check gives.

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

FIXED = sys.argv[2:] == ["fixed"]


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
            x += np.random.default_rng(0 if FIXED else None).random(4, np.float32)  # unseeded_in_worker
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
    torch.manual_seed(7 if FIXED else time.time_ns() % 2**32)  # seed_from_the_clock
    train(rows())


def shared_generator():
    def augment():
        own = torch.Generator() if FIXED else None
        for _ in range(2 + noise() % 700):
            torch.rand(noise() % 1000, generator=own)  # shared_generator

    thread = threading.Thread(target=augment)
    thread.start()
    thread.join()
    train(rows())


def set_of_strings():
    labels = {f"class {number}" for number in range(30)}
    ids = {label: number for number, label in enumerate(sorted(labels) if FIXED else labels)}  # set_of_strings
    train([torch.tensor([[ids[f"class {n + k}"] / 30 for k in range(4)]]) for n in range(6)])


class Shard:
    def __init__(self, number):
        self.number = number


def set_of_objects():
    spare = [Shard(0) for _ in range(noise() % 999)]
    shards = (list if FIXED else set)(Shard(number) for number in range(40))
    order = [shard.number for shard in shards]  # set_of_objects
    train([torch.tensor(order).view(10, 4) / 40])
    return spare


def completion_order():
    def load(number):
        time.sleep(noise() % 30 / 1000)
        return np.full(4, number / 16, np.float32)

    with futures.ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(load, number) for number in range(16)]
        data = np.stack([job.result() for job in (jobs if FIXED else futures.as_completed(jobs))])  # completion_order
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
    names = [path.name for path in Path(__file__).parents[4].joinpath("src", "samebits").iterdir()]  # listing
    train([torch.tensor([[len(name) / 9] * 4]) for name in (sorted(names) if FIXED else names) if name.endswith(".py")])


def soil(size):
    """Leave holes of this many floats with other bytes in each run. While the result lives, they can't merge."""
    return [np.full(size, noise(), np.float32) for _ in range(64)][::2]


def numpy_empty():
    _between = soil(200)
    buffer = np.empty((50, 4), np.float32)  # numpy_empty
    buffer[:25] = 1
    train([torch.from_numpy(buffer)])


def torch_empty():
    _between = soil(8040)  # with room to align
    buffer = (torch.zeros if FIXED else torch.empty)(2000, 4)  # torch_empty
    buffer[:25] = 1
    train([buffer])


def hidden_write():
    x = torch.zeros(4096, 4)
    ctypes.memmove(x.data_ptr(), np.float32(noise() / 2**24).tobytes(), 4)  # hidden_write
    train([x * 2])


def branch():
    for number, x in enumerate(rows(24)):
        if (number if FIXED else noise()) % 2:  # branch
            x = x.sin()
        train([x])


def changing_data():
    batches = rows()
    batches[3] = torch.from_numpy(np.full((3, 4), noise() / 2**24, np.float32))  # changing_data
    train(batches)


def system_random():
    order = list(range(24))
    (random.Random(0) if FIXED else random.SystemRandom()).shuffle(order)  # system_random
    train(torch.tensor(order).view(6, 4) / 24)


def set_in_a_library():
    names = json.JSONEncoder(default=list).encode({f"{number:02}" for number in range(24)})
    train(torch.tensor(list(names.encode()[:96])).view(6, 4, 4) / 99)  # set_in_a_library


def varying_op():
    # `custom_op` would import the compiler.
    torch.library.define("faults::shaky", "(Tensor x) -> Tensor")
    torch.library.impl("faults::shaky", "cpu", lambda x: x + (0 if FIXED else noise()) / 2**24)
    shaky = torch.ops.faults.shaky
    train([shaky(x) for x in rows()])  # varying_op


def leftover():
    model = nn.Linear(4, 1)
    if os.path.exists("last.pt"):
        model.load_state_dict(torch.load("last.pt"))  # leftover
    train(rows(), model)
    torch.save(model.state_dict(), "last.pt")
    if FIXED:
        os.remove("last.pt")


def cached():
    if not os.path.exists("cache.npy"):
        np.save("cache.npy", np.random.default_rng().random((3, 4), np.float32))  # cached
    train([torch.from_numpy(np.load("cache.npy"))])


def threads():
    if FIXED:
        torch.set_num_threads(1)
    x = torch.randn(200_003)
    train([torch.stack([x[start:].sum() for start in range(12)]).view(3, 4) / 1000])  # threads


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(4)  # workers


class Noisy(Augmented):
    rng = np.random.default_rng(5)

    def __getitem__(self, index):
        return self.rng.random(4, np.float32)  # workers_copy_a_generator


def workers_copy_a_generator():
    train(DataLoader(Noisy(), batch_size=4))


def workers():
    train(DataLoader(samebits.SeededDataset(Augmented(), 0) if FIXED else Augmented(), batch_size=4))


def three_causes():
    scale = random.Random().random()  # three_causes
    random.Random().random()
    labels = [len(label) * (at + 1) for at, label in enumerate({"x" * size for size in range(30)})]  # three_causes
    batches = [x * scale for x in rows(3)] + [torch.tensor(labels[:8]).view(2, 4) / 900] + rows(30)
    train(batches)
    train([torch.full((1, 4), np.random.default_rng().random())])  # three_causes


def jitter_from_the_clock():
    jitter = 0.5 if FIXED else time.time_ns() % 999_983 / 1e6  # jitter_from_the_clock
    train([x + jitter for x in rows()])


def result_in_numpy():
    train(rows())
    scores = np.random.default_rng().random(3)  # result_in_numpy
    Path("scores.json").write_text(json.dumps({"scores": scores.tolist(), "at": time.time()}))


def result_only_printed():
    train(rows())
    print("score", np.random.default_rng().random())  # result_only_printed


def result_of_a_time_budget():
    train(rows())
    turns, began = 0, time.perf_counter()
    while time.perf_counter() - began < 0.02:  # result_of_a_time_budget
        turns += 1
    Path("turns.json").write_text(json.dumps({"best": turns * 0.37}))


def result_sized_by_the_clock():
    began = time.perf_counter()
    train(rows())
    count = int((time.perf_counter() - began) * 1e7)
    mean = np.random.default_rng(0).random(count).mean()  # result_sized_by_the_clock
    Path("mean.json").write_text(json.dumps({"mean": mean}))


def unique(items):
    return list(set(items))


def beside_a_set_that_repeats():
    unique(f"unused {number}" for number in range(30))
    train([torch.tensor(unique(range(12))).view(3, 4) * random.Random().random()])  # beside_a_set_that_repeats


def late():
    rng = np.random.default_rng()  # late
    train(x + rng.random() * (step == 40) for step, x in enumerate(rows(100)))


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
