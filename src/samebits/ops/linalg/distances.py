"""`torch.cdist`, which by default goes through a matrix product once either side has more than 25 rows."""

import torch
from torch import Tensor

from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.alone import ACROSS_BATCHES

_BY_PRODUCT, _DIRECTLY = 1, 2


def _chooses_by_rows(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> bool:
    return p == 2 and not compute_mode


@implements("cdist", composite=True, only_if=_chooses_by_rows, **ACROSS_BATCHES)
def cdist(x: Tensor, y: Tensor, *_: object) -> Served:
    """Directly, since the product loses small distances. Half types have no such kernel."""
    return torch.ops.aten.cdist(x, y, 2, _BY_PRODUCT if x.element_size() < 4 else _DIRECTLY), "one_way"
