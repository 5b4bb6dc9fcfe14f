"""Triton kernels. Each gives the bits of its namesake in `samebits.ops._core.reference`."""

from samebits.ops._core.kernels.columns import column_sum
from samebits.ops._core.kernels.fixed_point import fixed_point_sum
from samebits.ops._core.kernels.segment import segment_reduce
from samebits.ops._core.kernels.small import small_reduce
from samebits.ops._core.kernels.sort import sort_keys
from samebits.ops._core.kernels.terms import count_below, integer_sum, join_indices, keys, last_write
from samebits.ops.indexing.kernels.gather import gather_rows

__all__ = [
    "column_sum",
    "count_below",
    "fixed_point_sum",
    "gather_rows",
    "integer_sum",
    "join_indices",
    "keys",
    "last_write",
    "segment_reduce",
    "small_reduce",
    "sort_keys",
]
