"""Gradient clipping with a norm that every rank agrees on."""

import math

import torch
from torch import Tensor, nn

from samebits.distributed.call import Operation
from samebits.distributed.collectives import start_all_reduce
from samebits.distributed.layout import Group
from samebits.distributed.shards import holdings, local
from samebits.errors import SettingError, UnsupportedError
from samebits.runtime.flags import uncompiled


@uncompiled
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale a model's gradients down to a norm of `max_norm`, as PyTorch does, and return their norm in float32.

    It counts each element once, whether it is on every rank or in a shard of FSDP2 or a tensor-parallel layer. The
    shards' norms are joined by an exact sum, so every rank gets the same bits.
    """
    if not (max_norm >= 0 and norm_type > 0):
        raise SettingError(f"max_norm is {max_norm} and norm_type {norm_type}. Give 0 or more, and more than 0.")
    gradients: dict[tuple[Group, ...], list[Tensor]] = {}
    device = None
    for holding in holdings(model, "clip_grad_norm_"):
        gradient = holding.tensor.grad
        if any(placement.is_partial() for placement in getattr(gradient, "placements", ())):
            raise UnsupportedError(f"The gradient of {holding.name} is a partial sum. Redistribute it before clipping.")
        _, values, across = local(holding if gradient is None else holding._replace(tensor=gradient))
        device = device or values.device
        # A rank joins its groups' sums even if none of its shards has a gradient.
        gradients.setdefault(across, []).extend([] if gradient is None else [values])
    if device is None:
        return torch.zeros((), dtype=torch.float32)

    kind, join, power = ("max", torch.max, 1.0) if math.isinf(norm_type) else ("sum", torch.sum, norm_type)
    totals = []
    for across, tensors in gradients.items():
        total = join(_norms(tensors, norm_type, device) ** power)
        for group in across:
            start_all_reduce(total, Operation(kind), group, async_op=False)
        totals.append(total)
    norm: Tensor = (join(torch.stack(totals)) ** (1 / power)).float()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for place, tensors in _by_place([tensor for each in gradients.values() for tensor in each]).items():
        torch._foreach_mul_(tensors, scale.to(place[0]))
    return norm


def _by_place(tensors: list[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    places: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        places.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return places


def _norms(tensors: list[Tensor], norm_type: float, device: torch.device) -> Tensor:
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    norms = [torch.zeros(1, dtype=torch.float64, device=device)]
    for (_, dtype), alike in _by_place([tensor for tensor in dense if tensor.numel()]).items():
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(torch._foreach_norm(alike, norm_type, dtype=wide)).to(device, torch.float64))
    return torch.cat(norms)
