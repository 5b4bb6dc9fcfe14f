"""Runs code just after a module is imported, so that a process pays only for the libraries that it uses."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from threading import local
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]

_actions: dict[str, list[Action]] = {}
_thread = local()


def after_import(name: str, action: Action) -> None:
    """Call `action(module)` once: now if the module is loaded, and otherwise before its importer gets it."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    # Under the launcher the mode begins inside `import torch`, and so inside the import of whatever asked for that.
    half_loaded = type(spec) in (ModuleSpec, _Loading) and getattr(spec, "_initializing", False)
    if name in sys.modules and not half_loaded:
        return action(sys.modules[name])
    _actions.setdefault(name, []).append(action)
    if half_loaded:
        spec.__class__ = _Loading


def after_own_imports(action: Callable[[], None]) -> None:
    """Call `action` once no samebits module is half imported, as one is while its own `import torch` runs."""
    if getattr(_thread, "own_depth", 0):
        vars(_thread).setdefault("postponed", []).append(action)
    else:
        action()


def missed() -> list[str]:
    """Modules that were loaded behind our back."""
    return [name for name in _actions if sys.modules.get(name) is not None]


class _Loading(ModuleSpec):
    """For a module whose loader we were too late to wrap. importlib clears this flag once the module has run."""

    def __setattr__(self, attribute: str, value: object) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            for action in _actions.pop(self.name, ()) if self.name in sys.modules else ():
                action(sys.modules[self.name])


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _actions and not (name.startswith("samebits.") and "torch" in _actions):
            return None
        # Other finders that wrap loaders search sys.meta_path too, and would come back here.
        searching = vars(_thread).setdefault("searching", set())
        if name in searching:
            return None
        searching.add(name)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
                    return spec
        finally:
            searching.remove(name)
        return None


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        own = self._name.startswith("samebits.")
        _thread.own_depth = getattr(_thread, "own_depth", 0) + own
        try:
            self._loader.exec_module(module)
        finally:
            _thread.own_depth -= own
        if own and not _thread.own_depth:
            for postponed in vars(_thread).pop("postponed", ()):
                postponed()
        actions = _actions.pop(self._name, [])
        try:
            for action in actions:
                action(module)
        except BaseException:
            # The import fails, and another try must not get the module unpatched.
            _actions[self._name] = actions
            raise
