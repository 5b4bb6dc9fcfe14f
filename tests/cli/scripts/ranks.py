"""Each rank writes what it drew to a file of its own."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np

from samebits import is_enabled, make_generator, rng_state, set_rng_state

import torch  # isort: skip

draws = [random.random(), np.random.rand(), torch.rand(1).item(), np.random.default_rng().random()]


def augment():
    return np.random.default_rng().random()


state = rng_state()
unbroken = augment()
set_rng_state(state)
shown = {
    "draws": draws,
    "enabled": is_enabled(),
    "seed": make_generator().initial_seed(),
    "resumes": augment() == unbroken,
}
Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(shown))
