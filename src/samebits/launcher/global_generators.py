"""The global generators under the launcher, and the seeds that the script gives them.

One that the script has not seeded would be random without the launcher. So when the script seeds only torch, say,
NumPy's gets a seed that depends on that one, or a study's runs would all share NumPy's numbers.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from samebits._patching import Patcher
from samebits.launcher import callers
from samebits.mode.rng import streams
from samebits.mode.settings import seed_numpy

# Their frames lie between a call such as `torch.manual_seed` and our hook.
_WRAPPERS = (
    "samebits.tools.record.",
    "samebits.launcher.",
    "samebits._patching.",
    "samebits.mode.rng.one_stream.",
    "random.",
    "torch.random.",
    "torch.cuda.random.",
    "torch._compile.",
    "torch._dynamo.eval_frame.",
)
# Seeding torch takes up to a millisecond, too long for a script that seeds NumPy for each sample.
_MOST_RESEEDS = 1000
_patch = Patcher("launcher", "note when the script saves or sets a generator's state")


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], object] | None
    # False for one that can be seeded behind our back.
    watched: bool


# The seed of this process's global generators. A library that is imported later starts from it too.
seed = 0
_loaded: dict[str, _Generator] = {}
# What `get_state` gave just after we seeded each.
_as_seeded: dict[str, object] = {}
_thread = threading.local()


def is_quiet() -> bool:
    return getattr(_thread, "quiet", False)


@contextmanager
def quietly() -> Iterator[None]:
    """What the launcher itself seeds, saves and restores is not the script's doing."""
    before, _thread.quiet = is_quiet(), True
    try:
        yield
    finally:
        _thread.quiet = before


def add(
    name: str, set_seed: Callable[[int], object], get_state: Callable[[], object] | None = None, watched: bool = True
) -> None:
    """Seed the global generator of a library that has just been imported."""
    _loaded[name] = _Generator(set_seed, get_state, watched)
    _seed([name])


def add_numpy(random: Any) -> None:
    # Without us it would load at the first draw, and so anew in each child that is forked before that.
    loaded_by_the_mode = is_quiet()

    def words() -> bytes:
        return bytes(random.mtrand._rand.get_state(legacy=False)["state"].get("key", b""))

    add("numpy", lambda seed: seed_numpy(random, seed), words)
    if loaded_by_the_mode:
        after_forks("numpy", lambda: "numpy" not in streams.claimed and not _changed(["numpy"]))


def after_forks(name: str, condition: Callable[[], bool] = lambda: True) -> None:
    """For a generator that is random in each forked child without the launcher."""

    def in_child() -> None:
        if condition():
            streams.claimed.discard(name)
            _seed([name])

    os.register_at_fork(after_in_child=in_child)


def reseed_all(key: int) -> None:
    """For a task whose worker, and so whatever ran there before it, was chosen by timing."""
    global seed
    seed = key % 2**63
    streams.claimed.difference_update(streams.GLOBAL_GENERATORS, _loaded)
    _seed(_loaded)


def reseed_unclaimed(key: int, unused_only: bool = False) -> None:
    global seed
    seed = key % 2**63
    unclaimed = _loaded.keys() - streams.claimed
    _seed(sorted(unclaimed - (_changed(unclaimed) if unused_only else changed_unseen()).keys()))


def _seed(names: Iterable[str]) -> None:
    with quietly():
        for name in tuple(names):
            generator = _loaded[name]
            generator.seed(seed)
            if generator.get_state is not None:
                _as_seeded[name] = generator.get_state()


def changed_unseen() -> dict[str, object]:
    """The states of those generators that the script may have seeded behind our back."""
    return _changed([name for name, each in _loaded.items() if not each.watched])


def _changed(names: Iterable[str]) -> dict[str, object]:
    with quietly():
        states = {name: get_state() for name in names if (get_state := _loaded[name].get_state) is not None}
    return {name: state for name, state in states.items() if state != _as_seeded.get(name)}


def note_seed(name: str, value: object, followed: bool = True) -> None:
    """A global generator has been given a seed."""
    asker = _asker(_WRAPPERS)
    if asker is None:
        return
    streams.claimed.add(name)
    # The compiler sets seeds only around its own work, and only on a cold cache.
    if followed and not str(asker.f_globals.get("__name__")).startswith("torch._"):
        follow(name, value)


def follow(name: str, value: object, unused_only: bool = False) -> None:
    """Make all that the script leaves unseeded depend on `value` from here on."""
    place, source = streams.follow(name, _plain(value)), streams.current()
    if source.leads and source.count(f"reseed {place}") <= _MOST_RESEEDS:
        reseed_unclaimed(source.draw("globals"), unused_only)


def note_mode(value: int) -> None:
    """The mode has seeded Python, NumPy and torch. Others, such as polars, go on with numbers that depend on that."""
    global seed
    if streams.current().leads:
        seed = streams.current().draw(f"globals {value}") % 2**63
        _seed(sorted(_loaded.keys() - streams.GLOBAL_GENERATORS - streams.claimed - changed_unseen().keys()))


def note_private_seed(value: object) -> None:
    """Another generator has been given a seed. A library's may come from anywhere, so only the user's own count."""
    if (plain := _plain(value)) is not None and (asker := _asker(_WRAPPERS)) and callers.is_users(asker.f_globals):
        # A generator that is made for each sample or step must leave alone those that training draws from.
        follow("private", plain, unused_only=True)


def note_state(name: str, saved: bool) -> None:
    """A global generator's state has been saved or set. The script may count on replaying from it."""
    # A recording saves states to look at them, and must not change the numbers by that.
    if name not in streams.claimed and _asker(_WRAPPERS[1:] if saved else _WRAPPERS) is not None:
        streams.claimed.add(name)


def watch_states(name: str | Callable[[], str], owner: Any, *functions: str) -> None:
    def call(saved: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        note_state(name if isinstance(name, str) else name(), saved)
        return original(*args, **kwargs)

    for function in functions:
        _patch.wrap(owner, function, partial(call, function.startswith("get")))


def _plain(value: Any) -> object:
    """A seed as built-in values, whose text is the same in every process. None for what is no seed."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    # Python refuses to write a very long number in decimal.
    if isinstance(value, int) and value.bit_length() > 1024:
        return hex(value)
    return value if isinstance(value, int | float | str | bytes | bytearray) else None


def _asker(wrappers: tuple[str, ...]) -> FrameType | None:
    """The frame that made the call, or None if samebits did."""
    frame: FrameType | None = None if is_quiet() else sys._getframe(1)
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(wrappers):
        frame = frame.f_back
    return None if frame is None or str(frame.f_globals.get("__name__")).startswith("samebits.") else frame
