"""Products with a sparse factor across batches, where `product.py` adds a row's terms in one chain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.refusing import refuse, rounds_in_forward
from samebits.ops._core.registry import COMPRESSED, COO, Serve, Served, implements
from samebits.ops.sparse import aten


def _multiplies(
    schema: str, serve: Serve, layouts: tuple[str, ...] = (COO, COMPRESSED), all_forms: bool = True, **given: int
) -> Callable[[Serve], Serve]:
    options: Any = {
        "across": "batches",
        "devices": ("CUDA", "CPU"),
        "only_if": rounds_in_forward,
        "all_forms": all_forms,
    }
    return implements(schema, name="sparse_mm", layouts=layouts, given={"serve": serve, **given}, **options)


@_multiplies("mm", aten.mm)
@_multiplies("bmm", aten.mm, rank=3)
@_multiplies("mv", aten.mv)
@_multiplies("hspmm", aten.hspmm, (COO,))
@_multiplies("addmm", aten.addmm)
@_multiplies("baddbmm.out", aten.addmm, (COMPRESSED,), rank=3)
@_multiplies("addmv.out", aten.addmv, (COMPRESSED,))
def multiply(*operands: Tensor, serve: Serve, out: Tensor | None = None, **options: Any) -> Served:
    if all(x.layout != torch.strided for x in operands[-2:]):
        return _two_sparse(*operands, out=out, **options)
    return serve(*operands, **options) if out is None else serve(*operands, out=out, **options)


def _two_sparse(*operands: Tensor, out: Tensor | None, beta: complex = 1, alpha: complex = 1, **_: int) -> Served:
    """MKL's order is unknown. PyTorch's CPU kernel for COO adds each result's terms by column, on one thread."""
    a, b = operands[-2:]
    # `torch.sparse.mm` comes as an `addmm` that ignores its addend.
    plain = out is None and alpha == 1 and (len(operands) == 2 or beta == 0)
    alike = all(x.is_cpu and x.dim() == 2 and (x.layout, x.dtype) == (a.layout, a.dtype) for x in operands)
    if (
        plain
        and alike
        and a.layout in (torch.sparse_coo, torch.sparse_csr)
        and a.dtype in (torch.float32, torch.float64)
    ):
        result = native(torch.sparse.mm, a.to_sparse_coo(), b.to_sparse_coo())
        return result if a.is_sparse else result.to_sparse_csr(), "by column"
    refuse("This product of two sparse matrices")
    return None
