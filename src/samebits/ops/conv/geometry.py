"""A convolution's sizes, checked as PyTorch checks them, and the memory format of its result."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.layouts import suggests_channels_last
from samebits.ops._core.sizes import blocks
from samebits.runtime import level
from samebits.runtime.level import Level

# A long chain loses accuracy, so one restarts after this many places. A tap's channels fill a multiple of 4 places.
CHAIN = 128
# The same for the weight's gradient, in positions. It is also the number of lanes where those serve.
GRADIENT_CHAIN = 64
# Of this few positions PyTorch makes short chains, one for each sample, and so must we to be as accurate.
_FEW_POSITIONS, _SHORT_CHAIN = 1024, 16
# That gradient's segments: the least length in chains and in lanes, the most of them, and of their sums' elements.
_SHORTEST, _SHORTEST_IN_LANES, _MOST_SEGMENTS, _MOST_SUMS = 512, 4096, 1024, 1 << 22


class Axis(NamedTuple):
    """One spatial dimension."""

    size: int = 1  # of the input
    length: int = 1  # of the output
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]
    groups: int
    channels: int  # of the input, in one group
    width: int  # of the output, in one group
    transposed: bool

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @property
    def positions(self) -> int:
        """In one sample of the output."""
        return prod(axis.length for axis in self.axes)

    @property
    def pointwise(self) -> bool:
        """Whether each output reads the input at its own position, and no other."""
        return not self.transposed and all(axis.taps == axis.stride == 1 and not axis.padding for axis in self.axes)

    @property
    def phases(self) -> int:
        """Outputs of a transposed convolution use the same taps if they lie a multiple of the stride apart."""
        return prod(axis.stride for axis in self.axes) if self.transposed else 1

    @property
    def positions_in_phase(self) -> int:
        """At most. Where the stride doesn't divide the output's length, later phases have fewer."""
        return prod(-(-axis.length // axis.stride) for axis in self.axes) if self.transposed else self.positions

    def is_one_chain(self, dtype: torch.dtype) -> bool:
        """Whether chains never restart. A GPU serves these without a matrix product."""
        return self.channels * self.width < 8 or dtype == torch.float64

    def in_lanes(self, dtype: torch.dtype) -> bool:
        """Whether the weight's gradient deals positions to lanes. If not, it is a matrix product."""
        return self.width < 4 or dtype == torch.float64

    def gradient_chain(self, batch: int) -> int:
        """Where the weight's gradient is a matrix product."""
        return _SHORT_CHAIN if batch * self.positions <= _FEW_POSITIONS else GRADIENT_CHAIN

    def segment_length(self, batch: int, dtype: torch.dtype) -> int:
        """For the weight's gradient, which cuts the batch's positions into segments that are added side by side."""
        segments = min(blocks(_MOST_SUMS, self.groups * self.width * self.channels * self.taps), _MOST_SEGMENTS)
        length = blocks(batch * self.positions, segments * GRADIENT_CHAIN) * GRADIENT_CHAIN
        return max(length, _SHORTEST_IN_LANES if self.in_lanes(dtype) else _SHORTEST)

    def reversed(self) -> "Geometry":
        """The convolution, with the same weight, that takes the result's gradient to the input's."""
        axes = tuple(Axis(length, size, *rest) for size, length, *rest in self.axes)
        return Geometry(axes, self.groups, self.width, self.channels, not self.transposed)

    def numbers(self) -> list[int]:
        """The fields of three axes, of which the first may be trivial."""
        return [number for axis in (Axis(),) * (3 - len(self.axes)) + self.axes for number in axis]

    def filters(self, weight: Tensor) -> Tensor:
        """The weight as [groups, width, channels, taps]."""
        if self.transposed:
            return weight.reshape(self.groups, self.channels, self.width, self.taps).transpose(1, 2)
        return weight.reshape(self.groups, self.width, self.channels, self.taps)


def geometry_of(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> Geometry | None:  # fmt: skip
    """None if PyTorch refuses the call, or has nothing to add up."""
    rank = weight.dim() - 2
    if not (1 <= rank <= 3 and x.dim() == weight.dim() and groups > 0 and x.numel() and weight.numel()):
        return None
    given = (stride, padding, dilation, output_padding)
    if weight.size(0) % groups or any(len(each) not in (1, rank) for each in given):
        return None
    channels, width = weight.size(1), weight.size(0) // groups
    if transposed:
        channels, width = width, channels
    if x.size(1) != groups * channels or (bias is not None and bias.shape != (groups * width,)):
        return None
    axes = []
    for at in range(rank):
        step, zeros, gap, extra = (each[at % len(each)] for each in given)
        size, taps = x.size(2 + at), weight.size(2 + at)
        if step < 1 or zeros < 0 or gap < 1 or extra < 0 or (transposed and extra >= step and extra >= gap):
            return None
        reach = gap * (taps - 1) + 1
        length = (size - 1) * step + reach + extra - 2 * zeros if transposed else (size + 2 * zeros - reach) // step + 1
        if length < 1:
            return None
        axes.append(Axis(size, length, taps, step, zeros, gap))
    return Geometry(tuple(axes), groups, channels, width, transposed)


def empty_result(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Channels last if either operand is, as with cuDNN and oneDNN.

    In float64 it is never so in 3-D, and on a GPU only across hardware.
    """
    lengths, outputs = [axis.length for axis in geometry.axes], geometry.groups * geometry.width
    keeps_format = x.dtype != torch.float64 or ((x.is_cpu or level.current is Level.HARDWARE) and len(lengths) < 3)
    # PyTorch makes a 1-D input contiguous, and gives it and the weight a second axis.
    if keeps_format and any(map(suggests_channels_last, (x, weight) if x.dim() > 3 else (weight.unsqueeze(2),))):
        return x.new_empty(x.size(0), *lengths, outputs).permute(0, x.dim() - 1, *range(1, x.dim() - 1))
    return x.new_empty(x.size(0), outputs, *lengths)
