"""The functions of torch that a dry run may call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samebits.runtime.plans import strides
from samebits.runtime.plans.sizes import Unplannable, dry_run, thread
from samebits.runtime.plans.tensors import Dense, Described, Memory, Shape


class DryFunctions(TorchFunctionMode):
    """Nothing real may happen in a dry run, not even a random draw."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dry_run() is None:
            return func(*args, **kwargs or {})
        if func not in functions:
            raise Unplannable(getattr(func, "__qualname__", None) or str(func))
        with self:
            return functions[func](*args, **kwargs or {})


def _empty(
    *sizes: Any, dtype: torch.dtype, device: torch.device, memory_format: Any = torch.contiguous_format
) -> Dense:
    if device.type == "cuda" and device.index is None:
        raise Unplannable("the current device")
    like: Dense = Dense(dtype=dtype, device=device, memory=Memory(0, 0, 0, device, thread.program))
    if memory_format == torch.contiguous_format:
        return like.new_empty(*sizes)
    like.shape, like.strides, like.offset = Shape(*sizes), strides.packed(*sizes), 0
    return like.empty_like(None, memory_format)


def _product(op: str) -> Callable[..., Described]:
    def multiply(a: Dense, b: Dense, *, out: Dense) -> Dense:
        if out.shape != (*a.shape[:-1], b.shape[-1]):
            raise Unplannable("an output that is resized")
        out.memory.steps.call(op, "out", a, b, out)
        return out

    return multiply


def _sum(x: Dense, dim: int, *, out: Dense) -> Dense:
    if out.shape != x.select(dim, 0).shape:
        raise Unplannable("an output that is resized")
    out.memory.steps.call("sum", "IntList_out", x, [dim], False, None, out)
    return out


def _promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
        return torch.promote_types(a, b)


# What stands for each. Our custom ops add themselves.
functions: dict[Any, Callable[..., Any]] = {
    torch.empty: _empty,
    torch.zeros: lambda *args, **options: _empty(*args, **options).zero_(),
    torch.empty_like: Dense.empty_like,
    torch.zeros_like: lambda *args, **options: Dense.empty_like(*args, **options).zero_(),
    torch.mm: _product("mm"),
    torch.bmm: _product("bmm"),
    torch.sum: _sum,
    torch.ops.aten._unsafe_view: Dense.view,
    torch.promote_types: _promoted,
}
