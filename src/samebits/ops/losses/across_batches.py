"""The NLL loss, summed so that ignored targets move no bit. PyTorch's unreduced loss adds nothing, and serves."""

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.rows import BOTH, total

_UNREDUCED, _MEAN = 0, 1


def is_reduced(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: object, **__: object) -> bool:
    return reduction != _UNREDUCED and input.dim() > 1 and input.numel() > 0


@implements("nll_loss_forward", name="nll_loss", across="batches", devices=BOTH, only_if=is_reduced, planned=False)
@implements(
    "nll_loss2d_forward", name="nll_loss", across="batches", devices=BOTH, only_if=is_reduced, planned=False,
    given={"spatial": True},
)  # fmt: skip
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, spatial: bool = False
) -> Served:
    """The loss and the total weight."""
    op = torch.ops.aten.nll_loss2d_forward if spatial else torch.ops.aten.nll_loss_forward
    losses = native(op.default, input, target, weight, _UNREDUCED, ignored)[0]
    dims, wide = range(losses.dim()), accumulator(input.dtype)
    counted = (target if target.dtype == torch.int64 else target.long()) != ignored
    weights = counted.to(wide) if weight is None else weight.reshape(-1)[target.long() * counted].where(counted, 0)
    loss, count = total(losses, dims, dtype=wide), total(weights, dims, dtype=wide)
    return ((loss / count if reduction == _MEAN else loss).to(input.dtype), count.to(input.dtype)), "fixed_point"
