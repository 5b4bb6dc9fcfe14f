"""Makes tensors of a call's random bits, and runs formulas on them. Element i, counted row by row, gets word i."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend, elementwise
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary.terms import Formula
from samebits.ops._core.native import native
from samebits.ops._core.results import writable
from samebits.ops.random import formulas
from samebits.ops.random.reference import words as reference
from samebits.ops.random.reference.philox import Key, threshold

# For `implements`. A draw moves a generator, which a plan would skip.
RANDOM: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "name": "random", "planned": False}
# Elements at a time, which bounds the memory that the bits take.
_AT_ONCE = 1 << 22


def suits(generator: torch.Generator | None, x: Tensor) -> bool:
    return generator is None or generator.device.type == x.device.type


def fillable(out: Tensor, generator: torch.Generator | None) -> bool:
    return suits(generator, out) and writable(out)


def bits(key: Key, like: Tensor, count: int, dtype: torch.dtype, lists: range = range(1), start: int = 0) -> Tensor:
    """A row for each list of words, as elements of 4 or 8 bytes, from element `start` on."""
    if not count:
        return like.new_empty((len(lists), 0), dtype=dtype)
    per_element = dtype.itemsize // 4
    words = like.new_empty((len(lists), -(-count * per_element // 4) * 4), dtype=torch.int32)
    backend.pick(reference.fill, like)(words, key, lists.start * reference.LIST_LENGTH + start * per_element)
    return words.view(dtype)[:, :count]


def kept(key: Key, like: Tensor, p: float) -> Tensor:
    """A contiguous mask, False with probability p."""
    mask = like.new_empty(like.shape, dtype=torch.bool)
    backend.pick(reference.drop, like)(None, mask, None, key, threshold(p), 1.0)
    return mask


def fill(
    out: Tensor, key: Key, formula: Formula, *parameters: Tensor | float, wide: bool = False, round: int = 0
) -> Tensor:
    """The formula gets bits for the arguments before its `parameters`. Each `round` has other bits."""
    wide = wide or out.dtype == torch.float64
    real, needed = torch.float64 if wide else torch.float32, formula.__code__.co_argcount - len(parameters)
    lists = range(round * needed, (round + 1) * needed)
    direct = out.is_contiguous() and out.dtype in FLOATS
    target = out if direct else out.new_empty(out.shape, dtype=out.dtype if out.dtype in FLOATS else real)
    if out.numel() <= _AT_ONCE or any(isinstance(x, Tensor) for x in parameters):
        parts = [target]
    else:
        parts = [*target.detach().view(-1).split(_AT_ONCE)]
    for at, part in enumerate(parts):
        rows = bits(key, out, part.numel(), real, lists, at * _AT_ONCE).view(needed, *part.shape)
        elementwise.apply(formula, *rows.unbind(), *parameters, wide=wide, out=part)
    return out if direct else native(out.copy_, target)


def by_rejection(key: Key, formula: Formula, *parameters: Tensor) -> Tensor:
    """In float64. The parameters have one shape. Each round draws again for the rejected elements, in their order."""
    flat = [x.detach().reshape(-1) for x in parameters]
    result = fill(flat[0].new_empty(flat[0].shape, dtype=torch.float64), key, formula, *flat)
    waiting, round = (result == formulas.REJECTED).nonzero()[:, 0], 1
    while len(waiting):
        drawn = fill(result.new_empty(len(waiting)), key, formula, *(x[waiting] for x in flat), round=round)
        native(result.index_copy_, 0, waiting, drawn)
        waiting, round = waiting[drawn == formulas.REJECTED], round + 1
    return result.view(parameters[0].shape)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From float64. A half type is reached through float32, since devices differ in whether they go straight."""
    return x if dtype == torch.float64 else x.float().to(dtype)
