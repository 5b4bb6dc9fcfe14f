"""GradScaler's ops. PyTorch's kernels that unscale gradients make one product for each, and serve on every device."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements

# Plans take no lists of tensors.
OPTIONS: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "all_forms": False, "planned": False}


def unscale(gradients: list[Tensor], scale: Tensor) -> None:
    """As GradScaler does before an optimizer that is not fused. The fused kernels divide instead."""
    inverse = native(torch.reciprocal, scale.double()).float()
    for device, dtype in dict.fromkeys((x.device, x.dtype) for x in gradients):
        own = [x._values() if x.is_sparse else x for x in gradients if (x.device, x.dtype) == (device, dtype)]
        unread = inverse.new_zeros((), device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(own, unread, inverse.to(device))


@implements("_amp_update_scale_", name="update_scale", **OPTIONS)
def update_scale(scale: Tensor, clean: Tensor, found_inf: Tensor, growth: float, backoff: float, every: int) -> Served:
    """`clean` counts the steps since the scale last changed."""
    kinds = [(x.dtype, x.numel(), x.device) for x in (scale, clean, found_inf)]
    if kinds != [(dtype, 1, scale.device) for dtype in (torch.float32, torch.int32, torch.float32)]:
        return None
    native(_update_scale, scale.view(()), clean.view(()), found_inf.view(()) != 0, growth, backoff, every)
    return scale, "float64"


def _update_scale(scale: Tensor, clean: Tensor, failed: Tensor, growth: float, backoff: float, every: int) -> None:
    due, wide = clean == every - 1, scale.double()
    grown = (wide * growth).float()
    scale.copy_(torch.where(failed, (wide * backoff).float(), torch.where(due & grown.isfinite(), grown, scale)))
    clean.add_(1).masked_fill_(failed | due, 0)
