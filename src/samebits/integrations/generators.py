"""Finds generators that a user's dataset or model holds, which no checkpoint saves."""

import random

import numpy as np
import torch

from samebits.mode.rng import contents

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def held_by(root: object, name: str) -> str | None:
    """The path to the nearest one."""
    return next((name + path for path, _ in contents.find(root, _GENERATORS)), None)
