"""The shape, dtype and strides that PyTorch's TensorIterator gives a result, in steps that a plan can follow."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from samebits.runtime.plans.sizes import needs_python

Sizes = Sequence[int]


def shape_of(tensors: Sequence[Tensor]) -> Sizes | None:
    """None if they don't broadcast."""
    shape: Sizes = tensors[0].shape
    for x in tensors[1:]:
        if (other := x.shape) == shape:
            continue
        longer, shorter = ([*shape], other) if len(shape) >= len(other) else ([*other], shape)
        for at, size in enumerate(shorter, len(longer) - len(shorter)):
            if size != longer[at] and size != 1:
                if longer[at] != 1:
                    return None
                longer[at] = size
        shape = tuple(longer)
    return shape


def real_dtype_of(operands: Sequence[object]) -> torch.dtype:
    """The floating type that real operands promote to. Tensors with dimensions count first, and numbers last."""
    floats = [x for x in operands if isinstance(x, Tensor) and x.dtype.is_floating_point]
    if not floats:
        needs_python("the default dtype")
        return torch.get_default_dtype()
    dtypes = {x.dtype for x in floats if x.dim()} or {x.dtype for x in floats}
    return reduce(torch.promote_types, dtypes)


def strides_in(shape: Sizes, x: Tensor) -> list[int]:
    """Those of `x` once it is broadcast."""
    missing = len(shape) - x.dim()
    sides = zip(shape[missing:], x.shape, x.stride(), strict=True)
    return [0] * missing + [stride if size == wanted else 0 for wanted, size, stride in sides]


def order_of(shape: Sizes, strides: Sequence[Sizes]) -> list[int]:
    """The dimensions from the fastest to the slowest. The first tensor that tells two of them apart decides."""

    def compare(a: int, b: int) -> int:
        for each in strides:
            if each[a] != 0 and each[b] != 0:
                if each[a] != each[b]:
                    return 1 if each[a] > each[b] else -1
                if shape[a] > shape[b]:
                    return 1
        return 0

    order = [*reversed(range(len(shape)))]
    for moving in range(1, len(order)):
        for other in reversed(range(moving)):
            if (outcome := compare(order[other], order[moving])) < 0:
                break
            if outcome > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order


def packed_in(shape: Sizes, order: Sizes) -> list[int]:
    """The strides of a tensor without gaps."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return strides


def merged(shape: Sizes, order: Sizes, strides: Sequence[Sizes]) -> tuple[list[int], list[list[int]]]:
    """The sizes, and each tensor's strides, in as few dimensions as can be. The fastest comes first."""
    sizes: list[int] = []
    kept: list[int] = []
    for dim in order:
        if shape[dim] == 1:
            continue
        if kept and all(each[dim] == each[kept[-1]] * sizes[-1] for each in strides):
            sizes[-1] = sizes[-1] * shape[dim]
        else:
            sizes.append(shape[dim])
            kept.append(dim)
    return sizes or [1], [[each[dim] for dim in kept] or [1] for each in strides]
