"""The ops of PyTorch's attention backends, across batches. Subclasses, `vmap` and some libraries call them directly.

Each returns what its own backward pass expects. The ops below these, for sequences of several lengths, are refused.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.refusing import refuse
from samebits.ops._core.registry import Serve, Served, implements
from samebits.ops.attention import invariant, layouts
from samebits.ops.attention import ops as attention
from samebits.ops.attention.backward import heads_inside
from samebits.runtime import generators


def _backend(name: str, dropout_at: int, device: str = "CUDA") -> Callable[[Serve], Serve]:
    def declare(function: Serve) -> Serve:
        @implements(name, name="attention", across="batches", devices=(device,), planned=False)
        @wraps(function)
        def serve(*args: Any, **options: Any) -> Served:
            if any(args[dropout_at : dropout_at + 1]):
                # A row's draws depend on its place anyway.
                return native(getattr(torch.ops.aten, name).default, *args, **options), "dropout"
            if (served := function(*args, **options)) is None:
                refuse(name, "with these arguments")
            return served

        return serve

    return declare


def _forward(
    inputs: tuple[Tensor, Tensor, Tensor], bias: Tensor | None, diagonal: int | None, scale: float | None
) -> tuple[Tensor, Tensor] | None:
    """The output, which lies as the query does, and the logsumexp."""
    query, key, value = inputs
    bias = None if bias is None else bias[(None,) * (4 - bias.dim())]
    if not (invariant.are_plain(*inputs, bias) and invariant.fit(*inputs, bias)):
        return None
    out, logsumexp = layouts.new_results(query, value, bias is not None)
    diagonal = key.shape[2] if diagonal is None else diagonal
    invariant.forward(*inputs, bias, diagonal, invariant.scale_of(query, scale), out, logsumexp)
    return attention.laid_out(out, torch.empty_like(query)) if out.shape == query.shape else out, logsumexp


@_backend("_scaled_dot_product_flash_attention", 3)
def flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, causal: bool = False, debug: bool = False,
    *, scale: float | None = None,
) -> Served:  # fmt: skip
    queries, keys = query.shape[-2], key.shape[-2]
    # Its diagonal ends in the last key.
    if debug or not (found := _forward((query, key, value), None, keys - queries if causal else None, scale)):
        return None
    state, unused = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
    return (*found, None, None, queries, keys, state, unused, query.new_empty(0)), "fused"


@_backend("_scaled_dot_product_efficient_attention", 5)
def efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, with_logsumexp: bool, dropout: float = 0.0,
    causal: bool = False, *, scale: float | None = None,
) -> Served:  # fmt: skip
    if not (found := _forward((query, key, value), bias, 0 if causal else None, scale)):
        return None
    out, logsumexp = found
    logsumexp = attention.padded(logsumexp) if with_logsumexp else logsumexp.new_empty(*query.shape[:2], 0)
    device = query.device if generators.capturing() else "cpu"
    seed, offset = (torch.empty((), dtype=torch.int64, device=device) for _ in range(2))
    return (attention.laid_out(out, heads_inside(out)), logsumexp, seed, offset), "fused"


@_backend("_scaled_dot_product_cudnn_attention", 5)
def cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, with_logsumexp: bool, dropout: float = 0.0,
    causal: bool = False, debug: bool = False, *, scale: float | None = None,
) -> Served:  # fmt: skip
    if debug or not (found := _forward((query, key, value), bias, 0 if causal else None, scale)):
        return None
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return (found[0], found[1][..., None], None, None, query.shape[2], key.shape[2], seed, offset, None), "fused"


@_backend("_scaled_dot_product_flash_attention_for_cpu", 3, "CPU")
def flash_for_cpu(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, causal: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> Served:  # fmt: skip
    if not (found := _forward((query, key, value), attn_mask, 0 if causal else None, scale)):
        return None
    return (found[0], found[1].mT.contiguous().mT), "fused"
