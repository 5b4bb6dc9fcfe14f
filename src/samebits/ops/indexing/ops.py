"""Scatters and gathers by name, with PyTorch's signatures. They repeat inside the mode and outside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core.results import deliver
from samebits.ops.indexing import lowering
from samebits.ops.indexing.autograd import Sorted, gathered, scattered
from samebits.ops.indexing.planning import IndexPlan, unpack


def _call(
    name: str, input: Tensor, *args: Any, plan: Sorted = (None, None), out: Tensor | None = None, **options: Any
) -> Tensor:
    problem = getattr(lowering, name)(input, *args, **options)
    if problem is not None:
        return deliver(name, scattered(name, input, problem, plan), out)
    # PyTorch raises its own error for a bad call. What it accepts is safe only if no two terms can meet.
    result: Tensor = getattr(torch, name)(input, *args, **options)
    tensors = [x for x in args if isinstance(x, Tensor)]
    if input.numel() and all(x.numel() for x in tensors) and any(x.numel() > 1 for x in tensors):
        raise UnsupportedError(
            f"samebits.ops.{name} has no kernel for these {input.dtype} arguments. "
            f"Call torch.{name} under samebits.reproducible(), which repeats or raises."
        )
    return deliver(name, result, out)


def index_add(
    input: Tensor, dim: int, index: Tensor | IndexPlan, source: Tensor, *, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.index_add`. Wide rows are added in index order, in chunks; crowded narrow ones in fixed point."""
    index, plan = unpack(index, input, dim)
    return _call("index_add", input, dim, index, source, alpha=alpha, plan=plan, out=out)


def index_reduce(
    input: Tensor, dim: int, index: Tensor | IndexPlan, source: Tensor, reduce: str,
    *, include_self: bool = True, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.index_reduce`. Terms combine in index order, in chunks."""
    index, plan = unpack(index, input, dim)
    return _call("index_reduce", input, dim, index, source, reduce, include_self=include_self, plan=plan, out=out)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_copy`. Of equal indices the last wins."""
    return _call("index_copy", input, dim, index, source, out=out)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex,
    *,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.scatter`. Of equal indices the last wins."""
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    options: dict[str, Any] = {} if reduce is None else {"reduce": reduce}
    return _call("scatter", input, dim, index, src, out=out, **options)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.scatter_add`, in the order of `index_add`."""
    return _call("scatter_add", input, dim, index, src, out=out)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str,
    *, include_self: bool = True, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.scatter_reduce`, in the order of `index_add` for a sum and of `index_reduce` otherwise."""
    return _call("scatter_reduce", input, dim, index, src, reduce, include_self=include_self, out=out)


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.index_put`. It accumulates in the order of `index_add`; otherwise the last of equal indices wins."""
    return _call("index_put", input, indices, values, accumulate)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.put`. It accumulates in the order of `index_add`; otherwise the last of equal indices wins."""
    return _call("put", input, index, source, accumulate)


def _in_place(functional: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(input: Tensor, *args: Any, **options: Any) -> Tensor:
        # Backward may need the old values, which the copy below replaces.
        tracked = any(isinstance(x, Tensor) and x.requires_grad for x in (input, *args, *options.values()))
        old = input.clone() if tracked else input
        return input.copy_(functional(old, *args, **options))

    update.__name__ = update.__qualname__ = f"{functional.__name__}_"
    update.__doc__ = f"`{functional.__name__}`, in place."
    return update


index_add_ = _in_place(index_add)
index_reduce_ = _in_place(index_reduce)
index_copy_ = _in_place(index_copy)
index_put_ = _in_place(index_put)
put_ = _in_place(put)
scatter_ = _in_place(scatter)
scatter_add_ = _in_place(scatter_add)
scatter_reduce_ = _in_place(scatter_reduce)


def index_select(input: Tensor, dim: int, index: Tensor | IndexPlan, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_select`, whose backward is our `index_add`."""
    index, plan = unpack(index, input, dim)
    problem = None
    if input.requires_grad and -input.dim() <= dim < input.dim():
        shape = list(input.shape)
        shape[dim] = index.numel()
        problem = lowering.index_add(input, dim, index, input.new_empty(()).expand(shape))
    if problem is None:
        return deliver("index_select", torch.index_select(input, dim, index), out)
    return deliver("index_select", gathered(input.reshape(problem.shape), problem.index, plan).view(shape), out)


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.gather`, whose backward is our `scatter_add`. A sparse gradient adds nothing up, and is PyTorch's."""
    problem = None
    if input.requires_grad and not sparse_grad:
        problem = lowering.scatter_add(input, dim, index, input.new_empty(()).expand(index.shape))
    if problem is None:
        return deliver("gather", torch.gather(input, dim, index, sparse_grad=sparse_grad), out)
    region = input if problem.region is None else problem.region(input)
    return deliver("gather", gathered(region.reshape(problem.shape), problem.index).view(index.shape), out)
