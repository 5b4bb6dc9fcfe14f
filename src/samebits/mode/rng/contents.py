"""Searches the objects that a user's dataset or model holds."""

import functools
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

_T = TypeVar("_T")
_MOST_OBJECTS, _MOST_ITEMS = 10_000, 32
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_READING = ("__getitem__", "__getitems__", "__iter__")


def find(root: object, kinds: type[_T] | tuple[type, ...], through_code: bool = False) -> Iterator[tuple[str, _T]]:
    """Each with its path, the nearest first. Of a large collection only the first items count, or all datasets.

    `through_code` adds what closures hold, and the globals that a dataset's methods name.
    """
    # Holding the objects keeps their ids from being used again.
    seen, waiting = {id(root): root}, deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, kinds):
            yield path, value  # type: ignore[misc]
        elif len(seen) < _MOST_OBJECTS or isinstance(value, Dataset) or _holds_datasets(value):
            for step, part in _parts(value) + (_named_by_code(value) if through_code else []):
                if id(part) not in seen and not isinstance(part, int | float | str | bytes | torch.Tensor):
                    seen[id(part)] = part
                    waiting.append((path + step, part))


def generator_in(root: object, name: str) -> str | None:
    """The path, starting with `name`, to the nearest random generator. No checkpoint saves those."""
    return next((name + path for path, _ in find(root, _GENERATORS)), None)


def _holds_datasets(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return isinstance(next(iter(value.values() if isinstance(value, dict) else value), None), Dataset)
    return False


def _parts(value: Any) -> list[tuple[str, Any]]:
    most = None if _holds_datasets(value) else _MOST_ITEMS
    if isinstance(value, list | tuple):
        return [(f"[{at}]", item) for at, item in enumerate(islice(value, most))]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), most)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    # A trainer leads to everything, and a loader to the generators that we gave it.
    if isinstance(value, type | ModuleType | FunctionType | DataLoader) or any(
        kind.__name__ in ("Trainer", "Accelerator") for kind in type(value).__mro__
    ):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    if isinstance(value, torch.nn.Module):
        attributes = {name: part for name, part in attributes.items() if "_hooks" not in name}
        attributes |= dict(value.named_children())
    return [(f".{name}", part) for name, part in attributes.items()]


def _named_by_code(value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, FunctionType):
        return [(f".{name}", getattr(type(value), name, None)) for name in _READING]
    names, closure = value.__code__.co_names, []
    for cell in value.__closure__ or ():
        # Its variable may not be set yet.
        with suppress(ValueError):
            closure.append((".__closure__", cell.cell_contents))
    named = [(f".{name}", value.__globals__.get(name)) for name in names]
    return closure + [(step, part) for step, part in named if isinstance(part, Dataset) or _holds_datasets(part)]
