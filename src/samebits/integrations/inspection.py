"""Looks through a user's samplers, datasets and models for state that a checkpoint would leave behind."""

import functools
import random
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Their samplers keep nothing from one epoch to the next but a generator and the epoch.
_KNOWN = ("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "transformers")
_MOST_OBJECTS, _MOST_ITEMS, _MOST_DEPTH = 10_000, 32, 8


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def walk(root: object, name: str, leave_out: object = None) -> Iterator[tuple[str, Any]]:
    """What an object holds, nearest first, with the path to each. Of a large collection only the first items count."""
    seen, waiting = {id(leave_out), id(root)}, deque([(name, root, 0)])
    while waiting:
        path, value, depth = waiting.popleft()
        yield path, value
        if depth < _MOST_DEPTH and len(seen) < _MOST_OBJECTS:
            for step, part in _parts(value):
                if id(part) not in seen and not isinstance(part, int | float | str | bytes | torch.Tensor):
                    seen.add(id(part))
                    waiting.append((path + step, part, depth + 1))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"[{at}]", item) for at, item in enumerate(islice(value, _MOST_ITEMS))]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    # A trainer leads to everything.
    if isinstance(value, (type, ModuleType, FunctionType, *_GENERATORS)) or type(value).__name__ == "Trainer":
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        attributes |= attributes.pop("_modules")
    return [(f".{name}", part) for name, part in attributes.items()]


def generators_in(root: object, name: str, leave_out: object = None) -> dict[str, Any]:
    return {path: value for path, value in walk(root, name, leave_out) if isinstance(value, _GENERATORS)}


def attributes_of(samplers: dict[str, Any]) -> dict[str, str]:
    """A summary of the plain attributes of the user's own samplers, to see later which have changed."""
    return {
        f"{path}.{name}": _summary(value)
        for path, sampler in samplers.items()
        if package_of(sampler) not in _KNOWN
        for name, value in vars(sampler).items()
        if not ("epoch" in name and hasattr(sampler, "set_epoch"))
    }


def _summary(value: Any, depth: int = 0) -> str:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return repr(value.reshape(-1)[:_MOST_ITEMS].tolist())
    if isinstance(value, list | tuple | dict) and depth < 2:
        return f"{len(value)} {[_summary(part, depth + 1) for _, part in _parts(value)]}"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
