"""Gives a seed from the run's streams to each generator that would take one from the operating system."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from samebits.errors import SamebitsError
from samebits.mode import streams
from samebits.mode.launch.imports import after_import
from samebits.mode.settings import seed_for_numpy

# The seed of this process's global generators. A library that is imported later starts from it too.
global_seed = 0


def install() -> None:
    after_import("random", _take_over_random)
    after_import("numpy.random", _take_over_numpy)


def reseed_globals(seed: int) -> None:
    """Seed the global generators that are loaded, and those that load later."""
    global global_seed
    global_seed = seed
    if "random" in sys.modules:
        sys.modules["random"].seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed_for_numpy(seed))
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def intercept_random(random: Any, choose: Callable[[Any, Any], Any]) -> None:
    """From now on a generator that is given a seed, or None, takes `choose(generator, seed)` instead."""
    original = random.Random.seed

    @functools.wraps(original)
    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        # Two runs at once must not pick the same names for their temporary files.
        original(self, a if streams.call_site()[0] == "tempfile" else choose(self, a), version)

    random.Random.seed = seed
    random.seed = random._inst.seed


def intercept_numpy(random: Any, fresh: Callable[[], int | None]) -> None:
    """From now on a generator with no seed takes `fresh()`, unless that is None."""
    # Every unseeded generator, of any kind and however it was imported, makes a SeedSequence, which calls this name.
    original, random.bit_generator.randbits = random.bit_generator.randbits, lambda bits: 1
    if random.SeedSequence().entropy != 1:
        version = sys.modules["numpy"].__version__
        raise SamebitsError(f"samebits can't seed the generators of NumPy {version}. Upgrade samebits.")
    random.bit_generator.randbits = lambda bits: original(bits) if (key := fresh()) is None else _bits(key, bits)


def _take_over_random(random: Any) -> None:
    intercept_random(random, lambda _, seed: streams.draw("random") if seed is None else seed)
    random.seed(global_seed)
    # After the hook by which `random` reseeds itself from the operating system in a forked child.
    os.register_at_fork(after_in_child=lambda: random.seed(global_seed))


def _take_over_numpy(random: Any) -> None:
    intercept_numpy(random, lambda: streams.draw("numpy"))
    random.seed(seed_for_numpy(global_seed))


def _bits(key: int, bits: int) -> int:
    value = key
    for word in range(1, -(-bits // 128)):
        value |= streams.derive(key, word) << 128 * word
    return value & (1 << bits) - 1
