"""The strides that PyTorch gives views and copies, also along dimensions of size 1, where they pick memory formats."""

from collections.abc import Sequence
from math import prod

Sizes = Sequence[int]


def packed(shape: Sizes) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size if size else step
    return tuple(reversed(strides))


def is_packed(shape: Sizes, strides: Sizes) -> bool:
    """Whether the tensor is contiguous."""
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        # The stride first, so that most plans don't depend on which sizes are 1.
        if stride != step and size != 1:
            return not prod(shape)
        step *= size
    return True


def is_dense(shape: Sizes, strides: Sizes) -> bool:
    if is_packed(shape, strides):
        return True
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    return is_packed([shape[dim] for dim in order], [strides[dim] for dim in order])


def of_copy(shape: Sizes, strides: Sizes) -> Sizes:
    """The dimensions keep their order in memory, and lose their gaps. A stride of 0 says nothing about that order."""
    if is_dense(shape, strides):
        return strides
    order = [*reversed(range(len(shape)))]
    for moving in range(1, len(order)):
        for other in reversed(range(moving)):
            a, b = order[other], order[moving]
            if strides[a] and strides[b] and strides[a] < strides[b]:
                break
            if strides[a] and strides[b] and (strides[a], shape[a]) > (strides[b], shape[b]):
                order[other], order[moving], moving = b, a, other
    found = dict(zip(reversed(order), packed([shape[dim] for dim in reversed(order)]), strict=True))
    return [found[dim] for dim in range(len(shape))]


def of_view(shape: Sizes, strides: Sizes, wanted: Sizes) -> tuple[int, ...] | None:
    """None if that takes a copy. Both shapes have the same number of elements, and some."""
    if not shape:
        return (1,) * len(wanted)
    # Dimensions that follow each other in memory form a run, which the new dimensions must split exactly.
    found: list[int] = []
    left, unit, length = list(wanted), strides[-1], 1
    for dim in reversed(range(len(shape))):
        length *= shape[dim]
        if dim and (strides[dim - 1] == length * unit or shape[dim - 1] == 1):
            continue
        covered = 1
        while left and (not dim or covered < length or left[-1] == 1):
            found.append(covered * unit)
            covered *= left.pop()
        if dim and covered != length:
            return None
        unit, length = strides[dim - 1], 1
    return tuple(reversed(found))


def of_expansion(shape: Sizes, strides: Sizes, wanted: Sizes) -> tuple[list[int], list[int]] | None:
    """The shape and strides, or None if the shapes don't fit."""
    sizes: list[int] = []
    steps: list[int] = []
    if len(wanted) < len(shape):
        return None
    for back, target in enumerate(reversed(wanted), 1):
        old = back <= len(shape)
        size, step = (shape[-back], strides[-back]) if old else (1, sizes[0] * steps[0] if shape else 0)
        if size != target and not (old and target == -1):
            if size != 1 or target < 0:
                return None
            size, step = target, 0
        sizes.insert(0, size)
        steps.insert(0, step)
    return sizes, steps
