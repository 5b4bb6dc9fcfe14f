"""PyTorch's rule for a result's memory format, in comparisons that a plan can follow."""

from torch import Tensor


def suggests_channels_last(x: Tensor) -> bool:
    """ATen's `suggest_memory_format`: strides ascend from the channels through the last axis to the batch."""
    least = 0
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return False
        least = x.stride(dim) * x.size(dim)
    return x.stride(1) != 0
