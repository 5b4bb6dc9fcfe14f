"""The CPU's scatter in which the last write wins."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.native import native
from samebits.ops._core.reference import terms as reference


@cpu_kernel_for(reference.last_write)
def last_write(out: Tensor, index: Tensor, src: Tensor, wrap: bool, contested: bool) -> None:
    """PyTorch's `scatter_` gives each line along its dimension to one thread, which writes in order."""
    places = native(reference.in_range, index, out.size(1), wrap)
    native(out.scatter_, 1, places.expand(src.shape), src)
