"""Segment reduction across batches. With no chunks, zeros before a segment's terms can't move a boundary."""

from torch import Tensor

from samebits.ops._core.reference.order import Old, Reduce, Segments
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops._core.reference.terms import in_range


def chain_reduce(
    out: Tensor, values: Tensor, segments: Segments, reduce: Reduce, old: Old,
    source: Tensor | None = None, weights: Tensor | None = None,
) -> None:  # fmt: skip
    """`segment_reduce`, with all of a segment's terms in one chain. For floats, and not for "last"."""
    segment_reduce(out, values, segments, reduce, old, source, weights, chunk=segments.terms + 1)


def every_segment(index: Tensor, size: int, wrap: bool) -> Segments:
    """A segment for each of `size` rows, from a [1, terms, 1] index that has yet to be checked."""
    keys = in_range(index.reshape(-1), size, wrap)
    offsets = keys.new_zeros(size + 1)
    offsets[1:] = keys.bincount(minlength=size).cumsum(0)
    return Segments(offsets, len(keys), keys.argsort(stable=True))
