"""Hashes of the numbers that an op or an optimizer is given, less what only spells the same thing another way."""

import numbers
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
_FILLS = ("fill", "full", "where", "scalar_tensor")
# In other ops, as in `(1 - mask) * -1e4`, only these and the far lower numbers are taken for a mask's.
_USUAL_MASKS = frozenset((_MASKED, -1e4, -65504, -1e5, -1e6))
_PEERS = ("root_rank", "src", "dst")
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
                found += name, "masked" if x <= _MASKED and _is_mask(schema, x) else number
                is_epsilon = 0 < x <= _MOST_EPSILON and (name == "eps" or (schema.adds and name != "alpha"))
                if is_epsilon or (schema.limits and 0 < abs(x) < -_MASKED):
                    guards.add(number)
            elif type(x) in (bool, complex) or (type(x) is str and schema.name.startswith("aten.")):
                found += name, x
    return _hashed(found), _hashed(sorted(map(repr, guards)))


def _is_mask(schema: Schema, number: float) -> bool:
    return number <= -1e9 or number in _USUAL_MASKS or any(word in schema.name for word in _FILLS)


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
        options = {name: _plain(group.get(name)) for name in optimizer.defaults if name not in _FORMS}
        if None in options.values():
            return 0
        found += sorted(options.items()), len(group["params"])
    return _hashed(found)


def _plain(value: object) -> str | None:
    """None for a tensor or the like. Reading it could wait for a GPU, so the update's own constants must show it."""
    if isinstance(value, list | tuple):
        parts = [*map(_plain, value)]
        return None if None in parts else repr(parts)
    if isinstance(value, numbers.Real):
        return repr(float(value))
    return repr(value) if value is None or isinstance(value, str) else None


def of_collective(schema: Schema, arguments: Iterable[tuple[int, Any]]) -> tuple[str, int]:
    """How it combines the ranks' values, and its root or peer."""
    given = {schema.names[at]: value for at, value in arguments if 0 <= at < len(schema.names)}
    way = given.get("reduce_op", "sum")
    if isinstance(way, torch.ScriptObject):
        way = torch.distributed.ReduceOp.RedOpType(way.op())  # type: ignore[attr-defined]
    # A functional collective is given the name, or a `ReduceOp`.
    kind = str(getattr(getattr(way, "op", way), "name", way)).lower()
    return kind, next((given[name] for name in _PEERS if type(given.get(name)) is int), 0)


def _hashed(parts: list[Any]) -> int:
    return zlib.crc32(ascii(parts).encode()) if parts else 0
