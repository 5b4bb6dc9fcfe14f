"""Adds the gradients of sampled points into the images that they were read from. One sort serves all channels."""

from collections.abc import Sequence

from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops.sampling.reference import splat as reference
from samebits.ops.sampling.reference.splat import Points, slot_count

_SCRATCH = 128 << 20  # bytes of transposed gradients and sums, unless _FEWEST_CHANNELS need more
_FEWEST_CHANNELS = 32


def splat(out: Tensor, grad: Tensor, points: Points, size: Sequence[int]) -> None:
    """Fill [images, channels, pixels] `out` from a gradient whose rows are numbered along dimensions 0 and 2.

    It is the ordered segment sum of the terms that `reference.splat.arrange` lists. That wants channels adjacent in
    memory, so both tensors are transposed, some channels at a time. How many does not change the bits.
    """
    images, channels, _ = out.shape
    rows, slots = grad.size(0) * grad.size(2), slot_count(images, size)
    segments, source, weights = backend.pick(reference.arrange, out)(points, rows, images, size)
    del points

    ready = grad.mT.is_contiguous()
    row_bytes = slots * out.element_size() + (0 if ready else rows * grad.element_size())
    step = min(max(1 << (_SCRATCH // row_bytes).bit_length() >> 1, _FEWEST_CHANNELS), channels)
    staged, summed = None if ready else grad.new_empty(rows * step), out.new_empty(slots * step)
    for first in range(0, channels, step):
        width = min(step, channels - first)
        if staged is None:
            values = grad.mT.view(1, rows, channels).narrow(2, first, width)
        else:
            values = staged[: rows * width].view(1, rows, width)
            backend.pick(reference.to_rows, out)(values, grad.narrow(1, first, width))
        sums = summed[: slots * width].view(1, slots, width)
        backend.pick(segment_reduce, out)(sums, values, segments, "sum", "zero", source, weights)
        backend.pick(reference.to_planes, out)(out.narrow(1, first, width), sums, size)
