"""Hashes of the numbers that an op or an optimizer is given, less what only spells the same thing another way."""

import struct
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from samebits.tools.record.schemas import Schema

# These set a result's shape, which is recorded anyway, or don't touch its values.
_IGNORED = frozenset(
    ("size", "input_sizes", "bias_sizes", "output_mask", "non_blocking", "pin_memory", "half_to_float", "keepdim")
)
_FORMS = frozenset(("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable"))
# Masks are filled with anything from -1e4, which is this in bfloat16, to -inf.
_MASKED = -9984
_MOST_EPSILON = 1e-3
_SINGLE = struct.Struct("<f")


def of_op(schema: Schema, arguments: Iterable[tuple[int, Any]]) -> tuple[int, int]:
    """A hash of all the constants, and one of those that may change no result for a long time: epsilons and limits."""
    found: list[object] = []
    guards: set[object] = set()
    first = None
    for at, value in arguments:
        name = schema.names[at] if 0 <= at < len(schema.names) else ""
        if name in _IGNORED:
            continue
        for x in value if isinstance(value, list | tuple) else (value,):
            if isinstance(x, Tensor):
                first = x if first is None else first
                break
            if type(x) is int and name == "dim" and first is not None:
                found.append(x % (first.dim() or 1))
            elif type(x) in (int, float) and not _is_default_scale(schema, name, x, first):
                narrow = (first is None or first.dtype is not torch.float64) and abs(x) < 1e38
                number = _SINGLE.unpack(_SINGLE.pack(x))[0] if narrow and (type(x) is float or abs(x) < 2**24) else x
                found += name, "masked" if x <= _MASKED else number
                is_epsilon = 0 < x <= _MOST_EPSILON and (name == "eps" or (schema.adds and name != "alpha"))
                if is_epsilon or (schema.limits and 0 < abs(x) < -_MASKED):
                    guards.add(number)
            elif type(x) in (bool, complex) or (type(x) is str and schema.name.startswith("aten.")):
                found += name, x
    return _hashed(found), _hashed(sorted(map(repr, guards)))


def _is_default_scale(schema: Schema, name: str, scale: float, first: Tensor | None) -> bool:
    """Each of an attention's ops begins with a tensor as wide as a head."""
    if name != "scale" or "attention" not in schema.name or first is None or first.is_nested or not first.dim():
        return False
    return abs(scale * scale * first.size(-1) - 1) < 1e-7


def of_optimizer(optimizer: Optimizer) -> int:
    """Equal for two of PyTorch's that update each weight by the same formula, fused or not. 0 for any other."""
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        return 0
    found: list[object] = [kind.__name__]
    for group in optimizer.param_groups:
        options = sorted((str(name), _plain(value)) for name, value in group.items() if name not in _FORMS)
        found += options, len(group["params"])
    return _hashed(found)


def _plain(value: object) -> str:
    """A tensor is left unread: it reaches the update as an op's input. Text is no hyperparameter."""
    if isinstance(value, list | tuple):
        return " ".join(map(_plain, value))
    return repr(float(value)) if isinstance(value, int | float) else ""


def _hashed(parts: list[Any]) -> int:
    return zlib.crc32(ascii(parts).encode()) if parts else 0
