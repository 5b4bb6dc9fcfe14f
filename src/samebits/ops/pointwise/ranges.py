"""`torch.arange` on a CPU, whose vector loop rounds once more than its scalar one, and starts anew in each thread."""

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements


def _rounds(start: float, end: float, step: float = 1, *, out: Tensor) -> bool:
    if not out.dtype.is_floating_point:
        return False
    return bool(start % 1 or step % 1) or max(abs(start), abs(end)) * torch.finfo(out.dtype).eps > 1


@implements("arange.start_out", across="batches", devices=("CPU",), only_if=_rounds, all_forms=False, planned=False)
def arange(start: float, end: float, step: float = 1, *, out: Tensor) -> Served:
    """So that a table of positions begins alike whatever its length."""
    places = torch.arange(native(torch.arange, start, end, step, out=out).numel(), device=out.device)
    return out.copy_(places.double().mul_(step).add_(start).view(out.shape)), "float64"
