"""The gradient of an embedding's table."""

from torch import Tensor

from samebits.ops._core.grouping import reduce_by_index


def add_rows(
    out: Tensor, index: Tensor, rows: Tensor, mean: bool, source: Tensor | None, weights: Tensor | None
) -> None:
    """Fill the contiguous table `out`: its row `index[t]` adds `rows[source[t]] * weights[t]`, or takes their mean.

    The order is `segment_reduce`'s, in chunks. Nothing is empty, and the three lists are contiguous.
    """
    factors = None if weights is None else weights[None]
    reduce_by_index(
        out[None], index.view(1, -1, 1), rows[None], "mean" if mean else "sum", "zero", False, source, factors
    )
