"""Random generators: who seeds them, and who draws from them in which thread."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from xxhash import xxh3_64_hexdigest

from samebits._patching import Patcher
from samebits.formats.trace.redacting import disguised
from samebits.launcher import callers, entropy, shared_random
from samebits.mode.rng import streams
from samebits.tools.record import hooks, places, state
from samebits.tools.record.places import Place
from samebits.tools.record.watch import clock

_T = TypeVar("_T")
_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state", "get_bit_generator", "set_bit_generator")
_GLOBAL = ("random", "numpy", "torch", "torch gpu")
# Under the launcher, what `random` is to the libraries that it doesn't know.
_LIBRARIES = "random library"
# The global generators that have been given a seed, and those that an experiment has given one.
_seeded: set[str] = set()
_seeded_by_experiment: set[str] = set()
_fixed: Counter[tuple[str, int]] = Counter()
_lock = threading.RLock()
_patch = Patcher("recorder", "note who seeds each generator and who draws from it")


def install() -> None:
    _patch.when_imported("random", _watch_random)
    _patch.when_imported("numpy.random", _watch_numpy)
    if streams.process is not None:
        assume_seeded()
        _patch.wrap(shared_random.LibraryFunction, "_function", _librarys_function)


def assume_seeded() -> None:
    _seeded.update(_GLOBAL)
    _seeded_by_experiment.clear()


def after_fork() -> None:
    global _lock
    _lock = threading.RLock()


def fingerprint(value: object) -> str:
    return xxh3_64_hexdigest(repr(value.tolist() if hasattr(value, "tolist") else value).encode(errors="replace"))


def fixed_seed(place: Place) -> int:
    """The next seed that an experiment gives a line. Workers always get the same, since timing orders their calls."""
    key = place.file, place.line
    helper = hooks.session is not None and hooks.session.helper
    _fixed[key] += not helper and threading.current_thread() is threading.main_thread()
    return streams.derive(key, _fixed[key] * (threading.current_thread() is threading.main_thread())) % 2**32


def unseeded(what: str, place: Place | None = None) -> int | None:
    """A seed for a generator that was given none, in an experiment."""
    caller = hooks.users_line()
    # A copy is made with no seed, and then given its state.
    if caller is None or places.copying() or (streams.process is not None and callers.caller_gets_seeds()):
        return None
    hooks.note("unseeded", place or caller, what)
    return fixed_seed(place or caller) if hooks.intervenes("unseeded", place or caller) else None


def seeded(library: str, seed: Any, is_global: bool) -> Any:
    """Note a seed, and return the one to use."""
    place, session = hooks.users_line(), hooks.session
    if is_global:
        _seeded.add(library)
    number = isinstance(seed, int) or (hasattr(seed, "__index__") and not getattr(seed, "shape", ()))
    plain = number or isinstance(seed, float | str | bytes | list | tuple) or hasattr(seed, "tolist")
    if place is None or session is None or not plain:
        return seed
    short = number and int(seed).bit_length() <= 128
    text = str(int(seed)) if short else f"#{fingerprint(hex(seed) if number else seed)}"
    text, subject = disguised(text) if text in session.arguments else text, library.removesuffix(" gpu")
    if state.thread.loading and places.loader_calls():
        hooks.note("derived", place, subject, text)
        return seed
    reading = clock.origin_of(int(seed) if number else seed)
    hooks.note("volatile" if reading else "seed", reading or place, subject, text)
    return 0 if hooks.intervenes("seed", reading or place) else seed


def restored(name: str, original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    # Recomputing activations restores a generator too, and loads no checkpoint.
    if hooks.session is not None and hooks.session.backward_place is None:
        hooks.note("restore", hooks.users_line(), name)
    return original(*args, **kwargs)


def using(name: str, how: str, place: Place | None, describe: Callable[[], str], seed: Callable[[int], object]) -> None:
    """A generator is about to be drawn from, or to have its state saved. If it is global it may have no seed."""
    if place is None or name not in (*_GLOBAL, _LIBRARIES) or name in _seeded:
        return
    with state.unwatched():
        # Two runs' states show whether it varies: it may have been restored from a checkpoint.
        if hooks.wanted("using", place, name, most=1):
            hooks.note("global", place, name, f"{describe()} {how}")
        if name not in _seeded_by_experiment and hooks.intervenes("unseeded", name):
            seed(0)
            _seeded.discard(name)
            _seeded_by_experiment.add(name)


def draw(
    name: str,
    place: Place | None,
    call: Callable[[], _T],
    describe: Callable[[], str],
    seed: Callable[[int], object],
    get: Callable[[], Any],
    put: Callable[[Any], object],
) -> _T:
    """Make one draw. `get` and `put` save and restore the generator's state, and `describe` gives a digest of it."""
    session = hooks.session
    if place is None or session is None:
        return call()
    using(name, "drew", place, describe, seed)
    thread = threading.current_thread()
    who = "loader" if state.thread.loading else "main" if thread is threading.main_thread() else disguised(thread.name)
    if hooks.wanted("draw", place, f"{name} {who}", most=1):
        with state.unwatched():
            session.note("draw", place, name, f"{describe()} {who}")
    if not any(kind == "shared" for kind, _, _ in session.plan.interventions):
        return call()
    with _lock, state.unwatched():
        if who == "main" or not hooks.intervenes("shared", place):
            return call()
        saved = get()
        seed(0)
        try:
            return call()
        finally:
            put(saved)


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

    return draw(name, place, call, lambda: _state_digest(get()), seed, get, put)


def _state_digest(value: Any) -> str:
    if isinstance(value, dict) or (isinstance(value, tuple) and isinstance(value[0], str)):
        return fingerprint([_state_digest(item) for item in (value.values() if isinstance(value, dict) else value)])
    return fingerprint(value)


def _draw_global(library: str, generator: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hooks.session is None or state.is_compiling():
        return original(*args, **kwargs)
    return python_draw(library, generator, hooks.users_line(), lambda: original(*args, **kwargs))


def _get_state(library: str, seed: Callable[[int], object], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hooks.session is not None and not state.is_compiling():
        using(library, "saved", hooks.users_line(), lambda: _state_digest(original(*args, **kwargs)), seed)
    return original(*args, **kwargs)


def _librarys_function(choose: Callable[[Any], Any], function: Any) -> Any:
    chosen = choose(function)
    if chosen is not function.__wrapped__:
        own = chosen.__self__
        using(_LIBRARIES, "drew", hooks.users_line(), lambda: _state_digest(own.getstate()), own.seed)
    return chosen


def _watch_functions(library: str, module: Any, generator: object) -> None:
    for name, function in list(vars(module).items()):
        if getattr(function, "__self__", None) is generator and name not in _NOT_DRAWS and not name.startswith("_"):
            _patch.wrap_builtin(module, name, partial(_draw_global, library, generator))


def _forget_random() -> None:
    _seeded.discard("random")
    _seeded_by_experiment.discard("random")


def _watch_random(random: Any) -> None:
    def choose(generator: Any, seed: Any) -> Any:
        return unseeded("random") if seed is None else seeded("random", seed, generator is random._inst)

    entropy.intercept_random(_patch, random, choose)
    _watch_functions("random", random, random._inst)
    _patch.wrap_builtin(random, "getstate", partial(_get_state, "random", random.seed))
    _patch.wrap_builtin(random, "setstate", partial(restored, "random"))
    if streams.process is None and hasattr(os, "register_at_fork"):
        # `random` reseeds itself from the operating system in a forked child.
        os.register_at_fork(after_in_child=_forget_random)


def _watch_numpy(random: Any) -> None:
    def seeding(is_global: bool) -> Callable[..., Any]:
        def call(original: Callable[..., Any], /, seed: Any = None) -> Any:
            if seed is None:
                return original(None)
            seed = seeded("numpy", seed, is_global)
            with state.unwatched():
                return original(seed)

        return call

    if "torch._dynamo" in sys.modules:
        from samebits.runtime.watching import settle_numpy_tables

        settle_numpy_tables()

    def legacy_seed(index: Callable[[Any], int], seed: Any) -> int:
        # `RandomState(seed)` first makes a generator with no seed, and then seeds it through this name.
        hooks.note("reseeded", hooks.users_line())
        return int(index(seeded("numpy", seed, is_global=False)))

    entropy.intercept_legacy_seeds(_patch, random, legacy_seed)
    entropy.intercept_numpy(_patch, random, lambda: unseeded("numpy"))
    _watch_functions("numpy", random, random.mtrand._rand)
    _patch.wrap_builtin(random, "seed", seeding(is_global=True))
    _patch.wrap_builtin(random, "default_rng", seeding(is_global=False))
    _patch.wrap_builtin(random, "get_state", partial(_get_state, "numpy", random.seed))
    _patch.wrap_builtin(random, "set_state", partial(restored, "numpy"))
