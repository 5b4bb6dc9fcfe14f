"""PyTorch's fused attention ops, served by cuDNN where that is faster than their own deterministic kernels.

Every backend's backward pass needs only the output and each row's logsumexp. So the passes are replaced one at a time,
each with the layouts of the op that it replaces, and either can fall back alone. Dropout is the exception, since
each backend draws in its own way: `choice` picks cuDNN for both passes.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.errors import UnsupportedError
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.attention import tiles as tiling
from samebits.ops.attention.backward import gradients, heads_inside
from samebits.runtime import cudnn, generators

aten = torch.ops.aten

HALVES: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
# Below these, as in decoding, PyTorch's kernels end sooner than cuDNN's are launched, and need no graph for each shape.
LEAST_SCORES = 2**24
LEAST_LENGTH = 64
# cuDNN's forward pass is not safe with -inf in a bias. This is float16's lowest value.
LOWEST_BIAS = -65504.0
# The memory-efficient op pads each head's logsumexp to a multiple of this.
_LOGSUMEXP_ROWS = 32


def in_halves(first: Tensor | None, *_: Any, **__: Any) -> bool:
    """The quickest reason to pass a call on."""
    return first is not None and first.dtype in HALVES


def is_well_formed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether this is a half-precision call with nothing to broadcast but its mask and its groups of heads."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and query.dtype == key.dtype == value.dtype and query.dtype in HALVES):
        return False
    if not query.device == key.device == value.device or 0 in (*q, *k, *v):
        return False
    (samples, heads, queries, width), keys = q, k[2]
    if k != (samples, v[1], v[2], width) or v[0] != samples or heads % k[1]:
        return False
    if width % 8 or v[3] % 8 or width > 256 or v[3] > 256:
        return False
    return mask is None or (
        2 <= mask.dim() <= 4
        and mask.dtype in (torch.bool, query.dtype)
        and mask.device == query.device
        and mask.shape[-1] == keys
        and all(n == 1 or n == full for n, full in zip(mask.shape[-2::-1], (queries, heads, samples), strict=False))
    )


def suits_cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if query.dim() != 4 or key.dim() != 4:
        return False
    (samples, heads, queries, width), keys = query.shape, key.shape[2]
    if queries < LEAST_LENGTH or keys < LEAST_LENGTH or samples * heads * queries * keys < LEAST_SCORES:
        return False
    generation = cudnn.generation(query.device)
    return (
        generation is not None
        and is_well_formed(query, key, value, mask)
        and (generation == 9 or max(width, value.shape[3]) <= 128)
        # The ops differ in where the diagonal of an oblong lies.
        and not (causal and (queries != keys or mask is not None))
    )


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as a 4-D bias."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.full((), -inf, dtype=dtype, device=mask.device))
    return mask[(None,) * (4 - mask.dim())]


def _compact(bias: Tensor) -> Tensor:
    return tiling.unexpanded(additive(bias, bias.dtype))


def finite(bias: Tensor) -> Tensor:
    return bias.clamp(min=LOWEST_BIAS).contiguous()


def empty_rows(bias: Tensor) -> Tensor:
    """The queries that may attend to nothing. PyTorch gives them zeros."""
    return bias.amax(-1, keepdim=True) == -inf


def fused_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    out, logsumexp, *_ = torch._scaled_dot_product_cudnn_attention(
        query, key, value, bias, True, dropout, causal, False, scale=scale
    )
    return out, logsumexp


def _forward(inputs: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    query, key, value = map(tiling.readable, inputs)
    bias = None if bias is None else _compact(bias)
    out, logsumexp = fused_forward(query, key, value, None if bias is None else finite(bias), 0.0, causal, scale)
    logsumexp = logsumexp.view(query.shape[:3])
    if bias is not None:
        empty = empty_rows(bias)
        out.masked_fill_(empty, 0)
        # Then every backward pass finds probabilities of 0 there.
        logsumexp.masked_fill_(empty[..., 0], 0)
    return out, logsumexp


def laid_out(x: Tensor, like: Tensor) -> Tensor:
    """Compiled code counts on an op's strides. `like` is empty."""
    return x if x.stride() == like.stride() else like.copy_(x)


def padded(logsumexp: Tensor) -> Tensor:
    """As the memory-efficient op keeps it."""
    return functional.pad(logsumexp, (0, -logsumexp.shape[2] % _LOGSUMEXP_ROWS), value=inf)


def _options(query: Tensor, scale: float | None, causal: bool, dropout: float = 0.0) -> cudnn.Options:
    return cudnn.Options(query.shape[3] ** -0.5 if scale is None else scale, causal, dropout)


@implements("_scaled_dot_product_flash_attention", name="attention")
def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Served:
    if dropout or debug or key.shape != value.shape or not suits_cudnn(query, key, value, None, causal):
        return None
    out, logsumexp = _forward((query, key, value), None, causal, scale)
    state, unused = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
    if out.stride() != query.stride():
        out = laid_out(out, torch.empty_like(query))
    return (out, logsumexp, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)), "forward"


@implements("_scaled_dot_product_efficient_attention", name="attention", only_if=in_halves)
def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Served:
    if dropout or (bias is not None and bias.dtype != query.dtype) or not suits_cudnn(query, key, value, bias, causal):
        return None
    out, logsumexp = _forward((query, key, value), bias, causal, scale)
    logsumexp = padded(logsumexp) if with_logsumexp else logsumexp.new_empty(*query.shape[:2], 0)
    device = query.device if generators.capturing() else "cpu"
    seed, offset = (torch.empty((), dtype=torch.int64, device=device) for _ in range(2))
    return (laid_out(out, heads_inside(out)), logsumexp, seed, offset), "forward"


@implements("_scaled_dot_product_flash_attention_backward", name="attention")
def flash_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Served:
    query, key, value, out, logsumexp, packed, _, _, _, dropout, causal, *_ = args
    if dropout or packed is not None or not _can_go_back(grad, query, key, value, out, logsumexp, None, causal):
        return None
    results = gradients((query, key, value, out, grad, logsumexp), torch.empty_like, _options(query, scale, causal))
    return (results, "cudnn") if results else None


@implements("_scaled_dot_product_efficient_attention_backward", name="attention", only_if=in_halves)
def efficient_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Served:
    query, key, value, bias, out, logsumexp, _, _, dropout, wanted, *rest = args
    causal = any(rest)
    if dropout or (bias is not None and wanted[3]):
        return None
    if not _can_go_back(grad, query, key, value, out, logsumexp, bias, causal):
        return None
    if bias is not None:
        # A forward pass outside the mode may have left an infinity for an empty row.
        bias, logsumexp = finite(_compact(bias)), logsumexp.clamp(min=2 * LOWEST_BIAS)
        logsumexp.masked_fill_(logsumexp == 2 * LOWEST_BIAS, 0)
    results = gradients((query, key, value, out, grad, logsumexp), heads_inside, _options(query, scale, causal), bias)
    return ((*results, None), "cudnn") if results else None


@implements("_scaled_dot_product_cudnn_attention_backward", name="attention")
def cudnn_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Served:
    """It never declines, since PyTorch's kernel always varies."""
    query, key, value, out, logsumexp, seed, offset, bias, packed, _, queries, keys, dropout, causal = args
    if grad is not None and packed is None and is_well_formed(query, key, value, bias):
        logsumexp, square = logsumexp.reshape(query.shape[:3]), not causal or queries == keys
        if square and cudnn.frontend() is not None:
            given, options = (query, key, value, out, grad, logsumexp), _options(query, scale, causal, dropout)
            compact, stream = None if bias is None else _compact(bias), (seed, offset) if dropout else (None, None)
            if results := gradients(given, torch.empty_like, options, compact, *stream):
                return results, "cudnn"
        if square and not dropout and bias is None and key.shape == value.shape:
            state = query.new_empty(2, dtype=torch.uint64)
            found = native(
                aten._scaled_dot_product_flash_attention_backward.default,
                grad, query, key, value, out, logsumexp, None, None, queries, keys, 0.0, causal, state, state[0],
                scale=scale,
            )  # fmt: skip
            return tuple(map(laid_out, found, map(torch.empty_like, (query, key, value)))), "flash"
    raise refusal()


def refusal() -> UnsupportedError:
    return UnsupportedError(
        "This backward pass of cuDNN attention has no repeatable path. Run the forward pass under the mode too, "
        "through scaled_dot_product_attention, and for nested tensors leave SDPBackend.CUDNN_ATTENTION out."
    )


def _can_go_back(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    bias: Tensor | None,
    causal: bool,
) -> bool:
    if grad is None or not suits_cudnn(query, key, value, bias, causal):
        return False
    (samples, heads, queries, _), sums = query.shape, logsumexp.shape
    return (
        grad.shape == out.shape == (samples, heads, queries, value.shape[3])
        and grad.dtype == out.dtype == query.dtype
        and grad.device == out.device == logsumexp.device == query.device
        and logsumexp.dtype == accumulator(query.dtype)
        and sums[:-1] == (samples, heads)
        and sums[2] >= queries
        and cudnn.frontend() is not None
    )
