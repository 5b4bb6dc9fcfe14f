"""Random generators: who seeds them, and who draws from them in which thread."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from xxhash import xxh3_64_hexdigest

from samebits.mode import streams
from samebits.mode.launch import entropy
from samebits.mode.launch.children import wrap
from samebits.mode.launch.imports import after_import
from samebits.recorder import flows, places, state
from samebits.recorder.places import Place

_T = TypeVar("_T")
_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state", "get_bit_generator", "set_bit_generator")
# The global generators that have been given a seed or a state.
_seeded: set[str] = set()
_lock = threading.RLock()


def install() -> None:
    after_import("random", _watch_random)
    after_import("numpy.random", _watch_numpy)
    if streams.process is not None:
        assume_seeded()


def assume_seeded() -> None:
    _seeded.update(("random", "numpy", "torch"))


def after_fork() -> None:
    global _lock
    _lock = threading.RLock()


def fingerprint(value: object) -> str:
    return xxh3_64_hexdigest(repr(value.tolist() if hasattr(value, "tolist") else value).encode(errors="replace"))


def unseeded(what: str) -> int | None:
    """A seed for a generator that was given none, in an experiment."""
    place = state.asker()
    # A copy is made with no seed, and then given its state.
    if streams.process is not None or places.copying():
        return None
    state.note("unseeded", place, what)
    return 0 if state.pinned("unseeded", place) else None


def seeded(library: str, seed: Any, is_global: bool) -> Any:
    """Note a seed, and return the one to use."""
    place = state.asker()
    if is_global:
        _seeded.add(library)
    if place is None:
        return seed
    place = _chooser(place)
    seed = 0 if state.pinned("seed", place) else seed
    number = isinstance(seed, int) or (hasattr(seed, "__index__") and not getattr(seed, "shape", ()))
    plain = number or isinstance(seed, float | str | bytes | list | tuple) or hasattr(seed, "tolist")
    if plain:
        state.note("seed", place, library, str(int(seed))[:40] if number else fingerprint(seed))
    return seed


def _chooser(place: Place) -> Place:
    """The line that chose a seed from the clock or the like, if one did."""
    with state.unwatched():
        for file, line in places.seeding_lines():
            if origin := flows.seed_origin(file, line):
                return places.at(file, origin)
    return place


def restored(library: str, original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    state.note("restore", state.asker(), library)
    # Saving and restoring a state that nobody seeded doesn't make it repeat, so `_seeded` stays as it is.
    return original(*args, **kwargs)


def draw(
    name: str,
    place: Place | None,
    call: Callable[[], _T],
    describe: Callable[[], str],
    seed: Callable[[int], object],
    save: Callable[[], Callable[[], object]],
) -> _T:
    """Make one draw. `describe` gives the generator's state, and `save` a function that brings it back."""
    session = state.session
    if place is None or session is None:
        return call()
    library = name.partition(" ")[0]
    if name in ("random", "numpy", "torch", "torch gpu") and library not in _seeded:
        state.note("unseeded", place, f"{library} global")
        if state.pinned("unseeded", place):
            with state.unwatched():
                seed(0)
            _seeded.add(library)
    thread = threading.current_thread()
    who = "loader" if state.thread.loading else "main" if thread is threading.main_thread() else thread.name
    if state.wanted("draw", place, f"{name} {who}", most=1):
        with state.unwatched():
            session.note("draw", place, time.time(), name, f"{describe()} {who}")
    if not any(pin[0] == "shared" for pin in session.plan.pins):
        return call()
    with _lock, state.unwatched():
        if who == "main" or not state.pinned("shared", place):
            return call()
        restore = save()
        seed(0)
        try:
            return call()
        finally:
            restore()


def python_draw(name: str, generator: Any, place: Place | None, call: Callable[[], _T]) -> _T:
    """A draw from a `random.Random`, a `RandomState` or a NumPy `Generator`."""
    if hasattr(generator, "getstate"):
        get, put, seed = generator.getstate, generator.setstate, generator.seed
    elif hasattr(generator, "get_state"):
        get, put, seed = lambda: generator.get_state(legacy=False), generator.set_state, generator.seed
    else:
        bits = generator.bit_generator
        get, put = lambda: bits.state, lambda value: setattr(bits, "state", value)

        def seed(value: int) -> None:
            put(type(bits)(value).state)

    def save() -> Callable[[], object]:
        saved = get()
        return lambda: put(saved)

    return draw(name, place, call, lambda: _state_digest(get()), seed, save)


def _state_digest(value: Any) -> str:
    return fingerprint([_state_digest(item) for item in value.values()] if isinstance(value, dict) else value)


class _Function:
    """Stands in for a method of a global generator, such as `random.shuffle`."""

    def __init__(self, library: str, module: str, original: Any) -> None:
        self._library, self.__wrapped__, self.__module__, self.__doc__ = library, original, module, original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        if state.session is None or state.is_compiling():
            return original(*args, **kwargs)
        return python_draw(self._library, original.__self__, state.asker(), lambda: original(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


def _watch_functions(library: str, module: Any, generator: object) -> None:
    originals = {}
    for name, function in list(vars(module).items()):
        if getattr(function, "__self__", None) is generator and name not in _NOT_DRAWS and not name.startswith("_"):
            originals[name] = function
            setattr(module, name, _Function(library, module.__name__, function))
    # Numba recognises the original functions by identity.
    after_import("numba.core", lambda _: vars(module).update(originals))


def _watch_random(random: Any) -> None:
    def choose(generator: Any, seed: Any) -> Any:
        if seed is not None:
            return seeded("random", seed, generator is random._inst)
        return unseeded("random")

    entropy.intercept_random(random, choose)
    _watch_functions("random", random, random._inst)
    wrap(random, "setstate", lambda *args: restored("random", *args))
    if streams.process is None and hasattr(os, "register_at_fork"):
        # `random` reseeds itself from the operating system in a forked child.
        os.register_at_fork(after_in_child=lambda: _seeded.discard("random"))


def _watch_numpy(random: Any) -> None:
    def seeding(is_global: bool) -> Callable[..., Any]:
        def call(original: Callable[..., Any], /, seed: Any = None) -> Any:
            return original(None if seed is None else seeded("numpy", seed, is_global))

        return call

    if "torch._dynamo" in sys.modules:
        from samebits.runtime.watching import settle_numpy_tables

        settle_numpy_tables()
    entropy.intercept_numpy(random, lambda: unseeded("numpy"))
    _watch_functions("numpy", random, random.mtrand._rand)
    wrap(random, "seed", seeding(is_global=True))
    wrap(random, "default_rng", seeding(is_global=False))
    wrap(random, "set_state", lambda *args, **kwargs: restored("numpy", *args, **kwargs))
