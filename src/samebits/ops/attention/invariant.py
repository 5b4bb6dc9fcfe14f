"""`scaled_dot_product_attention` across batches: one forward pass for every mask, length and choice of backend."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.registry import Served, implements
from samebits.ops.attention import gradients, layouts
from samebits.ops.attention.reference import forward as reference
from samebits.runtime import custom_ops, dispatch, transforms

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, diagonal: int, scale: float,
    out: Tensor, logsumexp: Tensor,
) -> None:  # fmt: skip
    """Fill the last two, for arguments that `fit`."""
    # Triton's products of float64 are new, and absent on most GPUs.
    attend = backend.pick(reference.attend, query, query.dtype != torch.float64 or not backend.has_kernels(query))
    attend(query, key, value, mask, diagonal, scale, out, logsumexp)


@torch.library.custom_op("samebits::attention", mutates_args=())
def _attention_op(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    results = layouts.new_results(query, value, mask is not None)
    forward(query, key, value, mask, 0 if causal else key.shape[2], scale, *results)
    return results


@_attention_op.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return layouts.new_results(query, value, mask is not None)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    arguments = *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[3]
    return *gradients.of(grad, *arguments), None, None


_attention = custom_ops.served(_attention_op, _backward, _remember)


@implements("scaled_dot_product_attention", name="attention", across="batches", devices=("CUDA", "CPU"), composite=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Served:
    """What is passed on ends in the ops of `backends.py`, or in products and a softmax, which are all invariant.

    With dropout, a row's draws depend on its place anyway.
    """
    if dropout or transforms.transformed() or not are_plain(query, key, value, mask):
        return None
    if mask is not None and mask.dim() < query.dim():
        mask = mask[(None,) * (query.dim() - mask.dim())]
    if fit(query, key, value, mask) and (enable_gqa or query.shape[1] == key.shape[1]):
        return _attention(query, key, value, mask, causal, scale_of(query, scale))[0], "fused"
    if (found := broadcast(query, key, value, mask, enable_gqa)) is None:
        return None
    leading, *tensors = found
    out = _attention(*tensors, causal, scale_of(query, scale))[0]
    return out.reshape(*leading, *out.shape[2:]), "fused"


def scale_of(query: Tensor, scale: float | None) -> float:
    return float(query.shape[-1] ** -0.5) if scale is None else scale


def are_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Dense tensors on one device, of dtypes that PyTorch takes."""
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if x.is_nested or x.layout != torch.strided or x.device != query.device or dispatch.is_wrapper(x):
            return False
    if not (query.dtype == key.dtype == value.dtype and query.dtype in _FLOATS):
        return False
    return mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)


def fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether these are 4-D and not empty, with nothing to broadcast but the mask and the groups of heads."""
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4 or 0 in q or 0 in v:
        return False
    if not (q[0] == k[0] == v[0] and k[1] == v[1] and k[2] == v[2] and q[3] == k[3] and q[1] % k[1] == 0):
        return False
    if mask is None:
        return True
    m = mask.shape
    return len(m) == 4 and m[0] in (1, q[0]) and m[1] in (1, q[1]) and m[2] in (1, q[2]) and m[3] in (1, k[2])


def broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[torch.Size, Tensor, Tensor, Tensor, Tensor | None] | None:
    """The result's leading sizes, and tensors that `fit`. None if they are empty or don't go together."""
    if min(query.dim(), key.dim(), value.dim()) < (3 if grouped else 2) or 0 in (*key.shape, *value.shape):
        return None
    if grouped:
        if query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]:
            return None
        key, value = (gradients.repeated(x, query.shape[-3]) for x in (key, value))
    try:
        of_scores = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        leading = torch.broadcast_shapes(of_scores, value.shape[:-2])
        if mask is not None:
            mask.expand(*of_scores, query.shape[-2], key.shape[-2])
    except RuntimeError:
        return None
    if 0 in (*leading, *query.shape):
        return None

    def flat(x: Tensor) -> Tensor:
        x = x.expand(*leading, *x.shape[-2:])
        return x.flatten(0, -4) if x.dim() >= 4 else x[(None,) * (4 - x.dim())]

    tensors = flat(query), flat(key), flat(value), None if mask is None else flat(mask)
    return (leading, *tensors) if fit(*tensors) else None
