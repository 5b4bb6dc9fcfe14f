"""Finds generators that a user's dataset or model holds, which no checkpoint saves."""

import functools
import random
from collections import deque
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_OBJECTS, _MOST_ITEMS = 10_000, 32


def held_by(root: object, name: str) -> str | None:
    """The path to the nearest one. Of a large collection only the first items count."""
    seen, waiting = {id(root)}, deque([(name, root)])
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, _GENERATORS):
            return path
        for step, part in _parts(value) if len(seen) < _MOST_OBJECTS else ():
            if id(part) not in seen and not isinstance(part, int | float | str | bytes | torch.Tensor):
                seen.add(id(part))
                waiting.append((path + step, part))
    return None


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"[{at}]", item) for at, item in enumerate(islice(value, _MOST_ITEMS))]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    # A trainer leads to everything, and a loader to the generators that we gave it.
    if isinstance(value, type | ModuleType | FunctionType | torch.utils.data.DataLoader) or any(
        kind.__name__ in ("Trainer", "Accelerator") for kind in type(value).__mro__
    ):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        attributes = {name: part for name, part in attributes.items() if "_hooks" not in name}
        attributes |= dict(value.named_children())
    return [(f".{name}", part) for name, part in attributes.items()]
