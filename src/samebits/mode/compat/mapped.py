"""Makes `torch.func.vmap` give each slice the bits of a call of its own, at `across="batches"`.

PyTorch's rules for these ops apply the bias or the scale in a second op, which rounds once more, or turn a product of
two matrices into a batched one, which adds in another order on a GPU. Ours call the op itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import wants_native
from samebits.ops._core.refusing import in_backward
from samebits.ops.attention import portable
from samebits.runtime import dispatch, level, mapping, private
from samebits.runtime.level import Level

# By op, the argument whose first dimension holds independent rows, which the mapped one can join.
_ROWS: dict[str, int | None] = {
    **dict.fromkeys(("convolution", "batch_norm", "group_norm", "instance_norm", "mm"), 0),
    "addmm": 1,
    **dict.fromkeys(("addmv", "baddbmm", "addbmm")),
}
# These take any number of leading dimensions in their first argument.
_LEADING = ("linear", "layer_norm")
# What updates running statistics stays with PyTorch's rule.
_UPDATES: dict[str, Callable[..., bool]] = {
    "batch_norm": lambda x, weight, bias, mean, variance, training, *_: training,
    "instance_norm": lambda x, weight, bias, mean, variance, own, *_: own and mean is not None,
}


@functools.cache
def install() -> None:
    private.require("across='batches'", private.MAPPED)
    for name in (*_ROWS, *_LEADING):
        dispatch.override(name, mapping.KEY, functools.partial(_kernel, name))
    dispatch.override("scaled_dot_product_attention", mapping.RANDOM_KEY, _attention)


def _attention(below: dispatch.Kernel) -> dispatch.Kernel:
    """PyTorch's rule picks a backend by the device, above the override that serves attention across hardware."""
    op = torch.ops.aten.scaled_dot_product_attention.default

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < Level.HARDWARE or wants_native.is_set():
            return below(keys, *args, **options)
        # With dropout it takes plain ops, which heed vmap's `randomness`.
        if any(args[4:5]) and (served := portable.attention(*args, **options)):
            return served[0]
        with mapping.past_random_key():
            return mapping.apply_rule(functools.partial(_rule, "attention", op), op, *args, **options)

    return kernel


def _kernel(name: str, below: dispatch.Kernel) -> dispatch.Kernel:
    op, updates = getattr(torch.ops.aten, name).default, _UPDATES.get(name, lambda *_: False)
    rule = functools.partial(_rule, name, op)

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < Level.BATCHES or wants_native.is_set() or in_backward() or updates(*args):
            return below(keys, *args, **options)
        return mapping.apply_rule(rule, op, *args, **options)

    return kernel


def _rule(name: str, op: Any, info: Any, dims: tuple[Any, ...], *args: Any, **options: Any) -> tuple[Tensor, int]:
    mapped = [at for at, dim in enumerate(dims) if isinstance(dim, int)]
    given = [x.movedim(dims[at], 0) if at in mapped else x for at, x in enumerate(args)]
    if name in _LEADING and mapped == [0]:
        return op(*given, **options), 0
    rows = _ROWS.get(name)
    # An addend with rows of its own would have to be repeated.
    if rows is not None and mapped == [rows] and given[rows].dim() > 2 and (name != "addmm" or given[0].dim() < 2):
        counts = given[rows].shape[:2]
        given[rows] = given[rows].flatten(0, 1)
        return op(*given, **options).unflatten(0, counts), 0
    if not info.batch_size:
        one = op(*(x.new_zeros(x.shape[1:]) if at in mapped else x for at, x in enumerate(given)), **options)
        return one[None][:0], 0
    # Each slice has weights of its own, as in an ensemble.
    slices = zip(*(x.unbind() if at in mapped else [x] * info.batch_size for at, x in enumerate(given)), strict=True)
    return torch.stack([op(*each, **options) for each in slices]), 0
