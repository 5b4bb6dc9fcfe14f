"""How the tensors of attention across batches lie in memory. All have the dimensions samples, heads, rows and width."""

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator


def steps_of(x: Tensor) -> list[int]:
    """The strides before the last, as broadcasting takes them."""
    return [0 if size == 1 else step for size, step in zip(x.shape[:3], x.stride()[:3], strict=True)]


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def in_rows(mask: Tensor, queries: int, keys: int, diagonal: int) -> Tensor:
    """A mask with dense rows, and no more of them than may differ."""
    for dim in range(3):
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)
    mask = with_dense_rows(mask if mask.shape[3] == keys else mask.expand(-1, -1, -1, keys))
    return mask if diagonal >= keys else mask.expand(-1, -1, queries, -1)


def new_results(query: Tensor, value: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    """The output and each query's logsumexp. Programs take views of the output, so it lies as PyTorch's would."""
    (samples, heads, queries, _), width = query.shape, value.shape[3]
    # The memory-efficient backend keeps a query's heads together. The others follow the query.
    efficient = query.is_cuda and (masked or query.dtype == torch.float32) and query.dtype != torch.float64
    fused = query.is_cpu or query.dtype != torch.float64
    if fused and not efficient and query.stride(1) < query.stride(0) < query.stride(2):
        # Tokens first, as in `nn.MultiheadAttention`.
        out = query.new_empty((queries, samples, heads, width)).permute(1, 2, 0, 3)
    elif (efficient and heads == value.shape[1]) or query.stride(1) < query.stride(2):
        out = query.new_empty((samples, queries, heads, width)).transpose(1, 2)
    else:
        out = query.new_empty((samples, heads, queries, width))
    return out, query.new_empty((samples, heads, queries), dtype=accumulator(query.dtype))


def like_query(x: Tensor, width: int) -> Tensor:
    """New dense rows, in the order of those of `x` on every device."""
    samples, heads, rows, _ = x.shape
    if x.stride(1) < x.stride(0) < x.stride(2):
        return x.new_empty((rows, samples, heads, width)).permute(1, 2, 0, 3)
    if x.stride(1) < x.stride(2):
        return x.new_empty((samples, rows, heads, width)).transpose(1, 2)
    return x.new_empty((samples, heads, rows, width))
