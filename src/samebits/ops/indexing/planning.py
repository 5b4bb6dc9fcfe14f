"""A fixed index, sorted once."""

import torch
from torch import Tensor

from samebits.ops._core.dtypes import INDEX_TYPES
from samebits.ops._core.grouping import group_index
from samebits.ops.indexing.autograd import Sorted
from samebits.runtime.flags import uncompiled


class IndexPlan:
    """A 1-D index into a dimension of `size`, sorted once for many calls.

    Pass it in place of the index to `index_add`, `index_reduce` or `index_select`: the bits are the same. It keeps a
    copy, so later changes to `index` do not reach it.
    """

    # Traced, the sort would be cut into a dozen graphs, and its launches would pin the sizes.
    @uncompiled
    def __init__(self, index: Tensor, size: int) -> None:
        if not isinstance(index, Tensor) or index.dim() != 1 or index.dtype not in INDEX_TYPES:
            found = f"{index.dtype} of shape {list(index.shape)}" if isinstance(index, Tensor) else repr(type(index))
            raise TypeError(f"IndexPlan takes a 1-D int64 or int32 tensor, not {found}; pass one row of an edge list")
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"size must be the length of the indexed dimension, an int of 0 or more, not {size!r}")
        self._index, self._size = index.clone(memory_format=torch.contiguous_format), size
        offsets, _, order, _ = group_index(self._index.view(1, index.size(0), 1), size, every_slot=True)
        assert order is not None
        self._sorted = (offsets, order)

    def __repr__(self) -> str:
        return f"IndexPlan({self._index.size(0)} indices into {self._size}, device='{self._index.device}')"


def unpack(index: Tensor | IndexPlan, input: Tensor, dim: int) -> tuple[Tensor, Sorted]:
    if not isinstance(index, IndexPlan):
        return index, (None, None)
    if input.size(dim) != index._size:
        raise ValueError(
            f"{index} does not fit dimension {dim}, of size {input.size(dim)}: build a plan with size={input.size(dim)}"
        )
    return index._index, index._sorted
