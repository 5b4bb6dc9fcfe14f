"""Places patches in their owners' order, and keeps the inventory."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress, repeat
from operator import is_
from types import ModuleType
from typing import Any, Literal, NamedTuple

from samebits._patching import wrapping
from samebits._patching.imports import after_import
from samebits._patching.wrapping import Function

Owner = Literal["sandbox", "launcher", "mode", "recorder", "audit"]
State = Literal["placed", "waiting", "no place"]

# From the innermost, which is next to the original, to the outermost.
OWNERS: tuple[Owner, ...] = ("sandbox", "launcher", "mode", "recorder", "audit")
_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()


class Patch(NamedTuple):
    name: str
    owner: Owner
    reason: str
    state: State


class _Layer(NamedTuple):
    patch: Patch
    make: Function
    # Held so that no other object gets its id.
    target: Any
    original: Any
    value: Any


# By the id of the patched object and the name in it, innermost first.
_layers: dict[tuple[int, str], list[_Layer]] = {}
_unplaced: list[Patch] = []


def inventory() -> list[Patch]:
    """This process's patches. Those on one name are listed innermost first."""
    return [layer.patch for layers in tuple(_layers.values()) for layer in layers] + _unplaced


def ignore(name: str) -> None:
    """As `if_missing`, for a patch that a release may do without."""


class Patcher:
    """Makes patches for one owner and reason.

    A `target` is a module, a class or another object, or the name of a module to wait for. `name` may be dotted.
    If a release lacks the name, the patch is listed as having no place and `if_missing` gets the name. Without
    `if_missing` the AttributeError goes on.
    """

    def __init__(self, owner: Owner, reason: str, if_missing: Callable[[str], object] | None = None) -> None:
        self.owner, self.reason, self.if_missing = owner, reason, if_missing

    def wrap(self, target: Any, name: str, replacement: Function) -> None:
        """`replacement` gets the original as its first argument."""
        self.replace(target, name, partial(wrapping.calling, replacement))

    def wrap_builtin(self, target: Any, name: str, replacement: Function) -> None:
        """As `wrap`, for a module's built-in function or bound method."""
        module = target if isinstance(target, str) else target.__name__
        self.replace(target, name, lambda original: wrapping.Builtin(module, name, original, replacement))

    def replace(self, target: Any, name: str, make: Function, label: str | None = None) -> None:
        """Put `make(original)` in its place. A nested function takes on the original's name and docstring.

        `make` is called again if a patch is put beneath this one, so it must do nothing else.
        `label` names a target that is neither a module nor a class, for the inventory.
        """
        self._patch(target, name, make, label, required=True)

    def set(self, target: Any, name: str, value: object, label: str | None = None) -> None:
        """Add a name, or put `value` there as it is."""
        self._patch(target, name, lambda _: value, label, required=False)

    def rebind(self, module: ModuleType, names: Iterable[str], where: Callable[[dict[str, Any]], bool] = bool) -> None:
        """Point what `from module import name` has bound at the patched names, in the globals that `where` accepts."""
        current = {
            id(layer.original): (layer.original, vars(module)[name])
            for name in names
            for layer in _layers.get((id(module), name), ())
            if layer.original is not _ABSENT
        }
        for other in list(sys.modules.values()):
            if isinstance(other, ModuleType) and where(vars(other)):
                bound = vars(other).copy()
                # Not by `id`, which calls every audit hook.
                for original, patched in current.values():
                    for name in compress(bound, map(is_, bound.values(), repeat(original))):
                        self.set(other, name, patched)

    def when_imported(self, module: str, action: Callable[[Any], object], name: str | None = None) -> None:
        """Call `action(module)` now or as it is imported. An AttributeError from it means that it found no place."""
        waiting = Patch(f"{module}.{name or '*'}", self.owner, self.reason, "waiting")
        _unplaced.append(waiting)

        def place(found: Any) -> None:
            try:
                action(found)
            except AttributeError as error:
                self._missing(f"{module}.{name or error.name or '*'}", error)
            _unplaced.remove(waiting)

        after_import(module, place)

    def no_place(self, name: str) -> None:
        """List a patch that this release has no place for."""
        if (patch := Patch(name, self.owner, self.reason, "no place")) not in _unplaced:
            _unplaced.append(patch)

    def _missing(self, name: str, error: AttributeError) -> None:
        self.no_place(name)
        if self.if_missing is None:
            raise error
        self.if_missing(name)

    def _patch(self, target: Any, path: str, make: Function, label: str | None, required: bool) -> None:
        if isinstance(target, str):
            return self.when_imported(target, lambda found: self._patch(found, path, make, label, required), path)
        *parents, name = path.split(".")
        patch = Patch(f"{label or _label(target)}.{path}", self.owner, self.reason, "placed")
        try:
            for parent in parents:
                target = getattr(target, parent)
            original = getattr(target, name) if required else getattr(target, name, _ABSENT)
        except AttributeError as error:
            return self._missing(patch.name, error)
        _place(patch, make, target, name, original)


def _label(target: Any) -> str:
    if isinstance(target, type):
        return f"{target.__module__}.{target.__qualname__}"
    return str(getattr(target, "__name__", None) or _label(type(target)))


def _place(patch: Patch, make: Function, target: Any, name: str, original: Any) -> None:
    layers = _layers.get((id(target), name), [])
    at, value = len(layers), getattr(target, "__dict__", {}).get(name)
    while at and layers[at - 1].value is value and OWNERS.index(layers[at - 1].patch.owner) > OWNERS.index(patch.owner):
        at -= 1
        original = value = layers[at].original
    rebuilt = []
    for each, maker in [(patch, make), *((layer.patch, layer.make) for layer in layers[at:])]:
        value = maker(original)
        wrapping.name_like(value, original, target, name)
        # shutil and os.fwalk ask this set whether they may pass a file descriptor. Not every original can be hashed.
        if callable(value) and any(original is function for function in os.supports_fd):
            os.supports_fd.add(value)
        rebuilt.append(_Layer(each, maker, target, original, value))
        original = value
    _store(target, name, value)
    _layers[id(target), name] = layers[:at] + rebuilt


def _store(target: Any, name: str, value: object) -> None:
    if not (isinstance(target, type) and target.__flags__ & _IMMUTABLE_TYPE):
        return setattr(target, name, value)
    import ctypes
    import gc

    # A C type such as torch.Generator is closed to setattr, and a subclass would miss the instances that C code makes.
    gc.get_referents(vars(target))[0][name] = value
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(target)
    if getattr(target, name) is not value:
        raise TypeError(f"samebits can't replace {_label(target)}.{name} in this Python. Upgrade samebits.")
