"""Running products and logs of summed exponentials.

PyTorch scans each of several rows in a fixed order. A lone row goes to a scan whose blocks pass totals on as they
happen to finish, and the flag replaces that for sums only.
"""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served, implements
from samebits.ops.statistics.reference import scan
from samebits.ops.statistics.reference.scan import Scan


def is_lone_row(x: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> bool:
    kind = dtype or (x if out is None else out).dtype
    return -x.dim() <= dim < x.dim() and x.numel() == x.size(dim) > 1 and (kind.is_floating_point or kind.is_complex)


@implements("cumprod", only_if=is_lone_row, given={"kind": "product"})
@implements("_logcumsumexp", only_if=is_lone_row, given={"kind": "log_sum"})
def running(x: Tensor, dim: int, *, dtype: torch.dtype | None = None, kind: Scan) -> Served:
    """For a lone row."""
    row = x.to(dtype or x.dtype).contiguous().view(-1)
    if row.dtype in FLOATS:
        return backend.pick(scan.scan, row)(row, kind).view(x.shape), "scan"
    # Triton has no complex type.
    both = (torch.cumprod if kind == "product" else torch.logcumsumexp)(row.expand(2, -1), 1)
    return both[0].clone().view(x.shape), "two_rows"
