"""Keeps unknown libraries away from the seed that the launcher gives Python's global generator.

They draw run names, ports and retry delays from `random.choice` and the like, which must differ between runs, and they
draw at times that vary, which would shift the script's numbers. So they get a generator of their own, seeded by the
operating system, until the script seeds the global one. From then on they share it, as they do without the launcher.

The module tells who looks a function up. The script gets the real one, which Numba and torch.compile know by identity.
"""

import importlib
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinMethodType, FrameType, ModuleType
from typing import Any

from samebits._patching import Patcher
from samebits._patching.wrapping import Builtin
from samebits.launcher import callers
from samebits.mode.rng import streams

# Among `streams.claimed` while libraries share the global generator, so that a checkpoint holds it.
_SHARED = "random shared"
_NOT_DRAWS = ("seed", "getstate", "setstate")
_MOST_SAVED = 4096
# PyTorch seeds `random` for all code that loads samples in a worker, so that code can't count on it to be unique.
_LOADING = "torch.utils.data._utils.fetch"

_private: Any = None
# For each state that was saved before the script's seed, the seed from which the libraries' generator went on.
_saved: OrderedDict[tuple[int, int], int] = OrderedDict()
_patch = Patcher("launcher", "keep unknown libraries' draws apart from the script's")


class LibraryFunction(Builtin):
    """What an unknown library gets for a function of `random`."""

    def __init__(self, name: str, original: Callable[..., Any]) -> None:
        self.__name__, self.__wrapped__ = name, original

    def _function(self) -> Any:
        return self.__wrapped__ if _SHARED in streams.claimed or _is_loading() else getattr(_private, self.__name__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function()(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        import copy

        # A copy of a built-in such as `random.random` is that function, and not one with a generator of its own.
        return self if isinstance(self.__wrapped__, BuiltinMethodType) else copy.deepcopy(self._function(), memo)

    def __reduce__(self) -> Any:
        return self._function().__reduce__()


def install(random: Any) -> None:
    global _private
    _private = random.Random(os.urandom(16))
    os.register_at_fork(after_in_child=lambda: share(False))
    drawing = [name for name, value in vars(random).items() if getattr(value, "__self__", None) is random._inst]
    attributes: dict[str, Any] = {name: _attribute(random, name) for name in drawing if name not in _NOT_DRAWS}
    # cloudpickle knows a module by its exact type.
    attributes["__reduce__"] = lambda _: (importlib.import_module, ("random",))
    _patch.set(random, "__class__", type("module", (ModuleType,), attributes | {"__slots__": ()}))


def _attribute(random: Any, name: str) -> property:
    namespace, get_frame = vars(random), sys._getframe
    # A hot loop may call `random.random`, so the usual case is kept short.
    seeded: set[object] = set()

    def get(_: object) -> Any:
        caller, value = get_frame(1).f_globals, namespace[name]
        if caller.get("__name__") in seeded:
            return value
        if callers.gets_seeds(caller):
            seeded.add(caller.get("__name__"))
            return value
        # Even once it is shared, since a library may keep the function until after a fork.
        return LibraryFunction(name, value) if getattr(value, "__self__", None) is random._inst else value

    return property(get, lambda _, value: namespace.__setitem__(name, value), lambda _: namespace.pop(name))


def _is_loading() -> bool:
    frame: FrameType | None = sys._getframe(1) if _LOADING in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _LOADING:
        frame = frame.f_back
    return frame is not None


def share(shared: bool) -> None:
    if shared:
        streams.claimed.add(_SHARED)
    else:
        streams.claimed.discard(_SHARED)
        _restart(int.from_bytes(os.urandom(16)))


def _restart(seed: int) -> None:
    # Past the hooks on `Random.seed`.
    sys.modules["_random"].Random.seed(_private, seed)
    _private.gauss_next = None


def saved(state: object) -> None:
    """Restoring the state must replay a library's draws too, as when one transform serves an image and its mask."""
    key = id(state), hash(state)
    _saved.pop(key, None)
    if _SHARED not in streams.claimed:
        _saved[key] = seed = _private.getrandbits(128)
        _restart(seed)
        if len(_saved) > _MOST_SAVED:
            _saved.popitem(last=False)


def restored(state: Any) -> None:
    seed = _saved.get((id(state), hash(state))) if type(state) is tuple else None
    if seed is None:
        streams.claimed.add(_SHARED)
    else:
        streams.claimed.discard(_SHARED)
        _restart(seed)
