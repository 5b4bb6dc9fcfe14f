"""Softmax and the normalisation layers across hardware. Their bits are those across batches.

Every op that a device may choose for batch norm ends in one function, so cuDNN's switch changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.norms import layers, softmax
from samebits.ops.reductions.rows import HARDWARE, is_filled

_Optional = Tensor | None
_OURS: dict[str, Any] = {"only_if": is_filled, **HARDWARE}

implements("_softmax", **_OURS)(softmax.softmax)
implements("_log_softmax", given={"log": True}, **_OURS)(softmax.softmax)
implements("_masked_softmax", name="softmax", planned=False, **_OURS)(softmax.masked_softmax)
implements("native_layer_norm", name="layer_norm", **_OURS)(layers.layer_norm)
implements("native_group_norm", name="group_norm", **_OURS)(layers.group_norm)
implements("_weight_norm_interface", name="weight_norm", planned=False, **_OURS)(layers.weight_norm)


def _widens(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    return x.dtype == torch.float16 and dtype == torch.float32


@implements("softmax.int", composite=True, only_if=_widens, given={"op": torch.softmax}, **HARDWARE)
@implements("log_softmax.int", composite=True, only_if=_widens, given={"op": torch.log_softmax}, **HARDWARE)
def widened_first(x: Tensor, dim: int, dtype: torch.dtype, *, op: Any) -> Served:
    """A GPU would widen inside the op, whose forward-mode derivative is then computed in float16."""
    return op(x.to(dtype), dim), "widened"


_BATCH_NORM: dict[str, Any] = {"name": "batch_norm", **_OURS}
for _schema in ("native_batch_norm", "_native_batch_norm_legit"):
    implements(_schema, given={"saves": False}, **_BATCH_NORM)(layers.batch_norm)
implements("_native_batch_norm_legit.no_stats", **_BATCH_NORM)(layers.batch_norm_no_stats)
implements("cudnn_batch_norm", name="batch_norm", across="hardware")(layers.cudnn_batch_norm)


@implements("_batch_norm_with_update", given={"training": True}, **_BATCH_NORM)
@implements("_batch_norm_no_update", given={"training": False}, **_BATCH_NORM)
def batch_norm_with_reserve(
    x: Tensor, weight: Tensor, bias: _Optional, running_mean: _Optional, running_var: _Optional,
    momentum: float, eps: float, *, training: bool,
) -> Served:  # fmt: skip
    return layers.cudnn_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)


def _is_well_formed(
    x: Tensor, weight: _Optional, bias: _Optional, mean: _Optional, variance: _Optional, training: bool, *_: object
) -> bool:
    """PyTorch checks these above its kernels."""
    given = [each for each in (weight, bias, mean, variance) if each is not None]
    stored = mean is not None and variance is not None
    return x.dim() > 1 and x.numel() > 0 and (training or stored) and all(each.numel() == x.size(1) for each in given)


@implements("batch_norm", across="hardware", composite=True, only_if=_is_well_formed, planned=False)
def batch_norm_without_cudnn(*args: Any) -> Served:
    """So that a GPU's trace has the same ops as a CPU's. The last argument is cuDNN's switch."""
    return torch.native_batch_norm(*args[:-1])[0], None


@implements("renorm", composite=True, planned=False, **_OURS)
@implements("renorm_", composite=True, planned=False, given={"in_place": True}, **_OURS)
def renorm(x: Tensor, order: float, dim: int, most: float, *, in_place: bool = False) -> Served:
    """Above autograd, since PyTorch's derivative takes the norms in float64 on a CPU only."""
    if isinstance(order, complex) or isinstance(most, complex) or not (order > 0 and most >= 0):
        return None
    if not x.is_floating_point() or x.dim() < 2 or not -x.dim() <= dim < x.dim():
        return None
    others = [each for each in range(x.dim()) if each != dim % x.dim()]
    wide = x.to(accumulator(x.dtype), copy=in_place)
    norms = torch.linalg.vector_norm(wide, order, others, True)
    factors = (torch.full_like(norms, most) / (norms + 1e-7)).where(norms > most, 1)
    return x.copy_(wide * factors) if in_place else (wide * factors).to(x.dtype).contiguous(), "fixed_point"
