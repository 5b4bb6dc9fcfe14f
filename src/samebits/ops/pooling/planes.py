"""Views an image batch as `[outer, *spatial, inner]`, which serves both memory formats without a transpose."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served
from samebits.ops.pooling.reference import windows
from samebits.ops.pooling.reference.windows import Axis, Kind
from samebits.runtime.inspection import prefers_channels_last


class Planes(NamedTuple):
    leading: tuple[int, ...]  # batch and channels, or channels alone
    channels_last: bool

    @classmethod
    def of(cls, shape: Sequence[int], rank: int, like: Tensor | None) -> "Planes":
        """In the memory format of `like`. Compiled code relies on each op's being the one that PyTorch gives."""
        leading = tuple(shape[:-rank])
        return cls(leading, like is not None and len(leading) == 2 and prefers_channels_last(like))

    def view(self, x: Tensor) -> Tensor:
        if self.channels_last:
            return x.movedim(1, -1).contiguous()
        return x.contiguous().view(prod(self.leading), *x.shape[len(self.leading) :], 1)

    def restore(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        if self.channels_last:
            return x.view(self.leading[0], *sizes, self.leading[1]).movedim(-1, 1)
        return x.view(*self.leading, *sizes)


def is_gradient(grad: Tensor, input: Tensor, rank: int) -> bool:
    """Whether `grad` can be that of an op on the last `rank` dimensions of `input`."""
    return (
        grad.dim() == input.dim()
        and grad.dim() - rank in (1, 2)
        and grad.shape[:-rank] == input.shape[:-rank]
        and (grad.dtype, grad.device) == (input.dtype, input.device)
    )


def gathered(grad: Tensor, kind: Kind, axes: Sequence[Axis], like: Tensor | None = None) -> Served:
    """The input's gradient, or None if `grad` is not that of these axes' outputs."""
    rank, sizes = len(axes), [axis.size for axis in axes]
    if list(grad.shape[-rank:]) != [axis.outputs for axis in axes] or grad.dtype.to_real() not in FLOATS:
        return None
    planes = Planes.of(grad.shape, rank, like)
    if not grad.numel() or 0 in sizes:
        return grad.new_zeros(*planes.leading, *sizes), "empty"
    flat = planes.view(grad)
    if grad.is_complex():
        flat = torch.view_as_real(flat).flatten(-2)
    # An axis that the op left as it was needs no pass, and joins a neighbour.
    while len(axes) > 1 and _unchanged(axes[0]):
        axes, flat = axes[1:], flat.flatten(0, 1)
    while len(axes) > 1 and _unchanged(axes[-1]):
        axes, flat = axes[:-1], flat.flatten(-2)
    result = backend.pick(windows.adjoint, grad)(flat, kind, axes)
    return planes.restore(result.view(grad.dtype) if grad.is_complex() else result, sizes), "gather"


def _unchanged(axis: Axis) -> bool:
    return axis == Axis(axis.size, axis.size)


def channels_first(x: Tensor) -> Tensor:
    """Contiguous, and with the usual strides in dimensions of size 1 too, by which PyTorch tells a memory format."""
    return x.contiguous().view(-1).view(x.shape)
