"""Plain torch code for each kernel, and the CPU path. It defines the bits of those that are alike across devices."""

from samebits.ops._core.reference.columns import column_sum
from samebits.ops._core.reference.fixed_point import fixed_point_sum
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops._core.reference.terms import count_below, integer_sum, keys, last_write, sort_keys

__all__ = [
    "column_sum",
    "count_below",
    "fixed_point_sum",
    "integer_sum",
    "keys",
    "last_write",
    "segment_reduce",
    "sort_keys",
]
