"""Products, and running sums and products. On a CPU, PyTorch's scans go term by term, and need no override."""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.refusing import refuse
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.ops import converted, is_inexact
from samebits.ops.reductions.reference import running as reference
from samebits.ops.reductions.reference.running import Running
from samebits.ops.reductions.rows import BOTH, checked_dims, reduced_shape


@implements("cumsum", across="batches", only_if=is_inexact)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Served:
    dims, dtype = checked_dims(x, [dim]), dtype or x.dtype
    if not dims or not x.numel() or dtype.to_real() not in FLOATS:
        return None
    x = converted(x, dtype)
    rows = (torch.view_as_real(x) if dtype.is_complex else x).movedim(dims[0], -1).contiguous()
    out = rows.new_empty(rows.shape, dtype=dtype.to_real())
    backend.pick(reference.running_sum, x)(out, rows.view(-1, rows.size(-1)))
    out = out.movedim(-1, dims[0]).contiguous()
    return torch.view_as_complex(out) if dtype.is_complex else out, "exact"


@implements("cumprod", across="batches", only_if=is_inexact, given={"kind": "product"})
@implements("_logcumsumexp", across="batches", only_if=is_inexact, given={"kind": "log_sum"})
def running(x: Tensor, dim: int, *, dtype: torch.dtype | None = None, kind: Running) -> Served:
    dims, dtype = checked_dims(x, [dim]), dtype or x.dtype
    if not dims or not x.numel():
        return None
    if dtype not in FLOATS:
        refuse("cumprod" if kind == "product" else "logcumsumexp", f"in {dtype}")
        return None
    out = x.new_empty(x.shape, dtype=dtype)
    backend.pick(reference.in_order, x)(out, converted(x, dtype).contiguous(), dims[0], kind, True)
    return out, "in_order"


@implements("prod", across="batches", devices=BOTH, only_if=is_inexact)
@implements("prod.dim_int", across="batches", devices=BOTH, only_if=is_inexact)
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Served:
    dims, dtype = checked_dims(x, None if dim is None else [dim]), dtype or x.dtype
    if not dims or not x.numel():
        return None
    if dtype not in FLOATS:
        refuse("prod", f"in {dtype}")
        return None
    out, x = x.new_empty(reduced_shape(x, dims, keepdim), dtype=dtype), converted(x, dtype).contiguous()
    backend.pick(reference.in_order, x)(out, x.view(-1) if dim is None else x, dims[0], "product", False)
    return out, "in_order"
