"""Sums, means, variances, vector norms and traces across hardware. Their bits are those across batches."""

import warnings
from typing import Any

from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions import ops
from samebits.ops.reductions.rows import HARDWARE, Dims, checked_dims, is_filled, length
from samebits.runtime.plans.sizes import needs_python


def rounds(x: Tensor, *args: object, **options: Any) -> bool:
    """Integers add up exactly, and an empty input gives a constant."""
    return x.numel() > 0 and ops.is_inexact(x, *args, **options)


implements("sum.dim_IntList", only_if=rounds, **HARDWARE)(ops.add_up)
implements("nansum", only_if=rounds, given={"term": "number"}, **HARDWARE)(ops.add_up)
implements("mean.dim", only_if=rounds, given={"mean": True}, **HARDWARE)(ops.add_up)

_NORM: dict[str, Any] = {"name": "vector_norm", "only_if": is_filled, **HARDWARE}
for _schema in ("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"):
    implements(_schema, **_NORM)(ops.vector_norm)
implements("linalg__powsum", given={"root": False}, **_NORM)(ops.vector_norm)

_VAR: dict[str, Any] = {"name": "var", "only_if": is_filled, **HARDWARE}


@implements("var.correction", **_VAR)
@implements("std.correction", given={"root": True}, **_VAR)
@implements("var_mean.correction", given={"with_mean": True}, **_VAR)
@implements("std_mean.correction", given={"root": True, "with_mean": True}, **_VAR)
def variance(x: Tensor, dim: Dims = None, *, correction: float | None = None, **options: Any) -> Served:
    dims = checked_dims(x, dim)
    if dims is None or x.dtype.to_real() not in FLOATS:
        return None
    correction = 1 if correction is None else correction
    if length(x, dims) <= correction:
        needs_python("a warning")
        correction = length(x, dims)
        warnings.warn(f"var(): degrees of freedom is <= 0. Give a correction under {correction}.", stacklevel=2)
    return ops.spread_of(x, dims, correction, **options)


@implements("trace", only_if=ops.is_inexact, planned=False, **HARDWARE)
def trace(x: Tensor) -> Served:
    return (x.diagonal().sum(), "fixed_point") if x.dim() == 2 else None
