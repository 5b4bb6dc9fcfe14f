"""Products with a sparse factor across batches, where `product.py` adds a row's terms in one chain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
        refuse("A product of two sparse matrices")
        return None
    return serve(*operands, **options) if out is None else serve(*operands, out=out, **options)
