"""The global generators of Python, NumPy and torch: seeding, saving and restoring them."""

import hashlib
import random
from collections.abc import Callable

import numpy as np
import torch

from samebits.mode.settings import seed_numpy
from samebits.ops.random.keys import follower
from samebits.runtime import generators


def seed_cpu(seed: int) -> None:
    """Below 2**32, the same as `random.seed`, `np.random.seed` and `torch.manual_seed` by hand.

    Across hardware, a GPU's draws follow this seed too.
    """
    follower.own_seed = seed
    random.seed(seed)
    seed_numpy(np.random, seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_cpu(seed)
    # A graph's replays draw from the generator as it is then, so a seed given during capture could not act.
    if not generators.capturing():
        torch.manual_seed(seed)
        follower.own_seed = None


def use_whole_seed(generator: torch.Generator) -> torch.Generator:
    """torch fills a CPU generator's table from the seed's low 32 bits. Fill it from all of them if there are more."""
    if generator.device.type == "cpu" and (seed := generator.initial_seed()) >= 2**32:
        state = generator.get_state()
        words = np.frombuffer(hashlib.shake_256(seed.to_bytes(8, "little")).digest(4 * 624), "<u4")
        # The table's 624 words take 64 bits each, and follow the seed and the position.
        state.numpy().view(np.uint64)[3:627] = words
        generator.set_state(state)
    return generator


def save_cpu() -> Callable[[], None]:
    """Return a function that puts the three CPU generators back as they are now."""
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    bit_generator, own_seed = np.random.get_bit_generator(), follower.own_seed  # type: ignore[attr-defined]

    def restore() -> None:
        random.setstate(python)
        np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined]
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        follower.own_seed = own_seed

    return restore
