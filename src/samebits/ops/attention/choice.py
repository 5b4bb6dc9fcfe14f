"""Picks the op for the calls of `scaled_dot_product_attention` that PyTorch's flag leaves with a slow one, or none.

The flag bars cuDNN. That fails a call that asks for it alone, sends grouped heads with a mask to the unfused backend,
and slows dropout down. PyTorch also fails where only the mask needs a gradient.
All here is differentiable and can be traced.
"""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend

from samebits.ops.attention import ops as attention
from samebits.ops.attention import tiles as tiling
from samebits.runtime import cudnn, dispatch, flags

aten = torch.ops.aten
# The memory-efficient op wants its inputs' rows aligned to this many elements.
_ALIGNMENT = 8


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None leaves the call to PyTorch, as it does every bad one."""
    # The mode switches cuDNN off, so it is on only by request.
    asked, mask, causal = cuda.cudnn_sdp_enabled(), attn_mask, is_causal
    learned = mask is not None and mask.requires_grad
    special = dropout_p or learned or (enable_gqa and mask is not None)
    if not (asked or (special and cuda.mem_efficient_sdp_enabled())):
        return None
    if _math_comes_first():
        return None
    if query.is_nested or key.is_nested or value.is_nested or not attention.is_well_formed(query, key, value, mask):
        return None
    grouped = query.shape[1] != key.shape[1]
    if (grouped and not enable_gqa) or not 0 <= dropout_p < 1:
        return None
    if not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        return None
    if (mask is not None and causal) or not has_fused_kernels(query.device):
        return None
    wrapped = dispatch.is_wrapper(query)
    if learned:
        # PyTorch would not keep the logsumexp for the mask's sake, and then read it in the backward pass.
        alone = torch.is_grad_enabled() and not (query.requires_grad or key.requires_grad or value.requires_grad)
        served = alone and not wrapped and cuda.mem_efficient_sdp_enabled()
        return _efficiently(query, key, value, mask, dropout_p, causal, scale) if served else None
    if dropout_p and not wrapped:
        out = _with_dropout(query, key, value, mask, dropout_p, causal, scale)
        if out is not None:
            return out
    # Some GPUs lack flash attention's backward pass for wider heads.
    plain = mask is None and key.shape[3] == value.shape[3] and (not causal or query.shape[2] == key.shape[2])
    if asked and plain and (query.shape[3] <= 192 or cudnn.generation(query.device)):
        return torch._scaled_dot_product_flash_attention(query, key, value, dropout_p, causal, scale=scale)[0]
    if asked or (grouped and mask is not None and not wrapped):
        return _efficiently(query, key, value, mask, dropout_p, causal, scale)
    return None


def _math_comes_first() -> bool:
    """cuDNN counts only in an order that the script chose, since `sdp_kernel` switches it on unless told not to."""
    order = flags.attention_priority()
    # PyTorch's own orders all have flash attention before math.
    chosen = order.index(SDPBackend.MATH.value) < order.index(SDPBackend.FLASH_ATTENTION.value)
    enabled = {
        SDPBackend.CUDNN_ATTENTION.value: chosen and cuda.cudnn_sdp_enabled(),
        SDPBackend.MATH.value: cuda.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION.value: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION.value: cuda.mem_efficient_sdp_enabled(),
    }
    return next(filter(enabled.get, order), None) == SDPBackend.MATH.value


@cache
def has_fused_kernels(device: torch.device) -> bool:
    return torch.version.cuda is not None and (8, 0) <= torch.cuda.get_device_capability(device) <= (12, 1)


def aligned_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """A mask as the memory-efficient op takes it."""
    bias = attention.additive(mask, query.dtype).expand(-1, -1, -1, keys)
    return functional.pad(bias, (0, -keys % _ALIGNMENT)).contiguous()[..., :keys].expand(*query.shape[:3], keys)


def _aligned(x: Tensor) -> Tensor:
    """The memory-efficient op raises for rows that aren't. By the offset, since a traced tensor has no address."""
    return tiling.packed(x) if any(n % _ALIGNMENT for n in (x.storage_offset(), *x.stride()[:3])) else x


def _efficiently(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    group, keys = query.shape[1] // key.shape[1], key.shape[2]
    query, key, value = map(_aligned, (query, key, value))
    if group > 1:
        key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    if mask is not None:
        mask = aligned_bias(mask, query, keys)
    wanted = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, mask))
    out: Tensor = aten._scaled_dot_product_efficient_attention.default(
        query, key, value, mask, wanted, dropout, causal, scale=scale
    )[0]
    return out


def _with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor | None:
    """Differentiable. Each tile is an op of its own, for which autograd keeps the seed and offset that it drew from.

    The choice must not depend on whether gradients are wanted: checkpointing runs a pass both ways.
    """
    if not all(isinstance(n, int) for n in (*query.shape, *key.shape)) or key.shape != value.shape:
        return None
    # There is no falling back in the backward pass, so only what cuDNN surely serves.
    if cudnn.generation(query.device) != 9 or query.shape[3] > 128:
        return None
    if not attention.suits_cudnn(query, key, value, mask, causal):
        return None
    # Not as a causal call, which may be cut into blocks although whole heads fit.
    plan = tiling.tiles(query.shape, key.shape, False)
    if (plan[0].queries.stop, plan[0].keys.stop) != (query.shape[2], key.shape[2]) or cudnn.frontend() is None:
        return None
    bias = None if mask is None else attention.additive(mask, query.dtype)
    safe = None if bias is None else attention.finite(bias)
    rows = [list(row) for _, row in groupby(plan, lambda tile: tile.samples.start)]
    outs = []
    by_sample = [_split(x, [row[0].samples for row in rows], 0) for x in (query, key, value)]
    for row, *inputs in zip(rows, *by_sample, strict=True):
        parts = [_split(x, [tile.key_heads for tile in row], 1) for x in inputs[1:]]
        found = []
        for tile, q, k, v in zip(row, _split(inputs[0], [tile.heads for tile in row], 1), *parts, strict=True):
            part = None if safe is None else tiling.bias_for(safe, tile).clone()
            found.append(attention.fused_forward(q, k, v, part, dropout, causal, scale)[0])
        outs.append(_joined(found, 1))
    out = _joined(outs, 0)
    return out if bias is None else out.masked_fill(attention.empty_rows(bias), 0)


def _split(x: Tensor, cuts: Sequence[slice], dim: int) -> list[Tensor]:
    """Cuts may repeat. Unlike slicing, this has one backward op, and not a zero-filled tensor for each part."""
    sizes = {cut.start: cut.stop - cut.start for cut in cuts}
    parts = dict(zip(sizes, x.split(list(sizes.values()), dim) if len(sizes) > 1 else [x], strict=True))
    return [parts[cut.start] for cut in cuts]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
