"""Each rank writes what it drew to a file of its own."""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import numpy as np

from samebits import is_enabled, make_generator, reproducible, rng_state, set_rng_state

import torch  # isort: skip

# Without the launcher, each child would be the first to load NumPy's generators.
forked = multiprocessing.SimpleQueue()
for _ in range(2):
    (child := multiprocessing.get_context("fork").Process(target=lambda: forked.put(np.random.rand()))).start()
    child.join()
draws = [random.random(), np.random.rand(), torch.rand(1).item(), np.random.default_rng().random()]
draws += [forked.get(), forked.get()]


def augment():
    return np.random.default_rng().random()


def epoch(seed):
    random.seed(seed)
    return [augment(), np.random.rand(), torch.rand(1).item()]


@reproducible(1)
def batches():
    while True:
        yield augment()


def block():
    with reproducible(1):
        return [augment(), augment()]


draws += epoch(1)
state = rng_state()
unbroken = [augment(), *epoch(1)]
steps = batches()
draws += [*unbroken, *block(), augment()]
replays = block() == block() == [next(steps), next(steps)]
set_rng_state(state)
resumes = [augment(), *epoch(1)] == unbroken

# A state from before the script's seeds counted has only the counts.
del state["stream_source"]
set_rng_state(state | {"streams": {"numpy __main__:augment": 3}})
source = sys.modules["samebits.mode.rng.streams"]
fourth = source.derive(source.process.key, "numpy __main__:augment", 4)
resumes &= augment() == np.random.default_rng(fourth).random()
shown = {
    "draws": draws,
    "enabled": is_enabled(),
    "seed": make_generator().initial_seed(),
    "resumes": resumes,
    "replays": replays,
}
Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(shown))
