"""Each `_foreach_*` op calls its op for one tensor, as PyTorch's do on a CPU. A GPU's own kernels round otherwise."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.registry import Served, implements
from samebits.ops.optim.scaling import OPTIONS
from samebits.runtime import foreach, operators

# The others, such as `neg` and `copy`, are exact, and catalog/hardware.toml lets them through.
_OPS = """
    acos add addcdiv addcmul asin atan clamp_max clamp_min cos cosh div erf erfc exp expm1 lerp lgamma log log10 log1p
    log2 max maximum minimum mm mul norm pow powsum reciprocal rsqrt sigmoid sin sinh sqrt sub tan tanh
"""
_ONE_OPERATION = ("add", "mul", "sub")


def each(*args: Any, schema: str, **options: Any) -> Served:
    return foreach.in_a_loop(schema)(*args, **options), "each"


def _may_differ(*args: Any, alpha: complex = 1) -> bool:
    """A GPU's kernel for many tensors stays where it makes one IEEE operation in their own type."""
    kinds = {x.dtype if isinstance(x, Tensor) else type(x) for x in _flat(args)} - {int, float}
    return alpha != 1 or kinds not in ({torch.float32}, {torch.float64})


def _flat(args: tuple[Any, ...]) -> Iterator[Any]:
    for x in args:
        yield from x if isinstance(x, list) else (x,)


for _op in _OPS.split():
    for _schema in (*operators.overloads(f"_foreach_{_op}"), *operators.overloads(f"_foreach_{_op}_")):
        # The `out=` forms call the others.
        if not _schema.endswith("out"):
            _only_if = _may_differ if _op in _ONE_OPERATION else None
            implements(_schema, name="foreach", only_if=_only_if, given={"schema": _schema}, **OPTIONS)(each)
