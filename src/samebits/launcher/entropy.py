"""Gives a seed from the run's streams to each generator that would take one from the operating system."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from samebits._patching import Patcher
from samebits.errors import SamebitsError
from samebits.launcher import callers, global_generators, shared_random
from samebits.mode.rng import streams

_patch = Patcher("launcher", "seed generators that have no seed, and follow the seeds that the script sets")


def install() -> None:
    _patch.when_imported("random", _patch_random)
    _patch.when_imported("numpy.random", _patch_numpy)


def fresh(kind: str) -> int | None:
    """A seed for a generator that was given none, or None if it is to keep the operating system's."""
    return streams.draw(kind) if callers.caller_gets_seeds() else None


def intercept_random(patch: Patcher, random: Any, choose: Callable[[Any, Any], Any]) -> None:
    """From now on a generator that is given a seed, or None, takes `choose(generator, seed)` instead."""

    def choosing(original: Callable[..., None]) -> Callable[..., None]:
        def seed(self: Any, a: Any = None, version: int = 2) -> None:
            # Two runs at once must not pick the same names for their temporary files.
            original(self, a if streams.call_site()[0] == "tempfile" else choose(self, a), version)

        return seed

    patch.replace(random.Random, "seed", choosing)
    patch.replace(random, "seed", lambda _: random._inst.seed)


def intercept_numpy(patch: Patcher, random: Any, fresh: Callable[[], int | None]) -> None:
    """From now on a generator with no seed takes `fresh()`, unless that is None."""
    probing = True

    def choosing(original: Callable[[int], int]) -> Callable[[int], int]:
        return lambda bits: 1 if probing else original(bits) if (key := fresh()) is None else _bits(key, bits)

    # Every unseeded generator, of any kind and however it was imported, makes a SeedSequence, which calls this name.
    patch.replace(random.bit_generator, "randbits", choosing)
    reached, probing = random.SeedSequence().entropy == 1, False
    if not reached:
        version = sys.modules["numpy"].__version__
        raise SamebitsError(f"samebits can't seed the generators of NumPy {version}. Upgrade samebits.")


def intercept_legacy_seeds(patch: Patcher, random: Any, index: Callable[[Callable[[Any], int], Any], int]) -> None:
    """`RandomState` is closed to changes, but it passes each seed through `operator.index`, which this wraps."""
    patch.replace(
        random._mt19937,
        "operator",
        lambda inner: SimpleNamespace(**vars(inner) | {"index": partial(index, inner.index)}),
    )


def _patch_random(random: Any) -> None:
    def choose(generator: Any, seed: Any) -> Any:
        if generator is not random._inst:
            global_generators.note_private_seed(seed)
            return fresh("random") if seed is None else seed
        if not global_generators.is_quiet():
            shared_random.share(seed is not None)
        if seed is None:
            return streams.draw("random")
        global_generators.note_seed("random", seed)
        return seed

    def getstate(original: Callable[..., Any], generator: Any) -> Any:
        state = original(generator)
        if generator is random._inst:
            global_generators.note_state("random", saved=True)
            shared_random.saved(state)
        return state

    def setstate(original: Callable[..., None], generator: Any, state: Any) -> None:
        original(generator, state)
        if generator is random._inst:
            global_generators.note_state("random", saved=False)
            shared_random.restored(state)

    shared_random.install(random)
    intercept_random(_patch, random, choose)
    _patch.wrap(random.Random, "getstate", getstate)
    _patch.wrap(random.Random, "setstate", setstate)
    _patch.set(random, "getstate", random._inst.getstate)
    _patch.set(random, "setstate", random._inst.setstate)
    global_generators.add(
        "random", lambda seed: random.seed(seed), lambda: sys.modules["_random"].Random.getstate(random._inst)
    )
    # After the hook by which `random` reseeds itself from the operating system.
    global_generators.after_forks("random")


def _patch_numpy(random: Any) -> None:
    def index(original: Callable[[Any], int], value: Any) -> int:
        if not global_generators.is_quiet():
            # If it is held, this is the global generator, reached some other way than by `np.random.seed`.
            lock = random.mtrand._rand._bit_generator.lock
            # From NumPy 2.4 it is reentrant.
            if lock._is_owned() if hasattr(lock, "_is_owned") else lock.locked():
                global_generators.note_state("numpy", saved=False)
            else:
                global_generators.note_private_seed(value)
        return original(value)

    def seed(original: Callable[..., None], /, seed: Any = None) -> None:
        with global_generators.quietly():
            original(seed)
        if seed is not None:
            global_generators.note_seed("numpy", seed)

    def default_rng(original: Callable[..., Any], /, seed: Any = None) -> Any:
        global_generators.note_private_seed(seed.entropy if isinstance(seed, random.SeedSequence) else seed)
        return original(seed)

    intercept_numpy(_patch, random, lambda: fresh("numpy"))
    intercept_legacy_seeds(_patch, random, index)
    _patch.wrap(random, "seed", seed)
    _patch.wrap(random, "default_rng", default_rng)
    global_generators.watch_states("numpy", random, "get_state", "set_state", "get_bit_generator", "set_bit_generator")
    global_generators.add_numpy(random)


def _bits(key: int, bits: int) -> int:
    value = key
    for word in range(1, -(-bits // 128)):
        value |= streams.derive(key, word) << 128 * word
    return value & (1 << bits) - 1
