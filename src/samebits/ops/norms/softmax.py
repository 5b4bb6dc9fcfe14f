"""Softmax and its logarithm. Each takes ATen's arguments."""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served, implements
from samebits.ops.norms.reference import softmax as reference
from samebits.ops.reductions.rows import BOTH, checked_dims, total

_SOURCE_MASK, _PADDING_MASK = 0, 1


@implements("_softmax", across="batches", devices=BOTH)
@implements("_log_softmax", across="batches", devices=BOTH, given={"log": True})
def softmax(x: Tensor, dim: int, half_to_float: bool, *, log: bool = False) -> Served:
    dims = checked_dims(x, [dim])
    if dims is None or not x.numel() or x.dtype not in FLOATS:
        return None
    if half_to_float and not (x.dtype == torch.float16 and x.is_cuda):
        return None
    x = x.contiguous()
    if x.dtype == torch.float64:
        below = x - x.amax(dims, keepdim=True)
        exps = below.exp()
        return below - total(exps, dims, True).log() if log else exps / total(exps, dims, True), "fixed_point"
    out = x.new_empty(x.shape, dtype=torch.float32 if half_to_float else x.dtype)
    backend.pick(reference.softmax, x)(out, x, dims[0] if dims else 0, log)
    return out, "fixed_point"


@implements("_masked_softmax", name="softmax", across="batches", devices=BOTH, planned=False)
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Served:
    """What the fast path of `nn.MultiheadAttention` calls."""
    if mask.dtype != torch.bool or mask_type not in (0, 1, 2):
        return None
    if x.dim() == 4 and mask_type == _PADDING_MASK and mask.shape == (x.size(0), x.size(3)):
        mask = mask[:, None, None]
    elif mask.shape != x.shape and not (x.dim() == 4 and mask_type == _SOURCE_MASK and mask.shape == x.shape[2:]):
        return None
    return softmax(x.masked_fill(mask, -torch.inf), -1 if dim is None else dim, False)
