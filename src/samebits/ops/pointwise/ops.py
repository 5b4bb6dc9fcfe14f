"""The other elementwise ops that depend on position on a CPU, and the calls in which they do."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import COMPLEX, HALVES
from samebits.ops._core.refusing import in_backward, refuse
from samebits.ops._core.registry import Served, Test, implements
from samebits.ops.pointwise import whole_vectors

# PyTorch makes these of products, quotients and square roots.
_PLAIN_POWERS = (0, 1, 2, 3, -1, -2, 0.5)


def _any_call(*_: Any, **__: Any) -> bool:
    return True


def _complex(*args: Any, **_: Any) -> bool:
    # A loop, since `x * y` waits for it.
    for x in args:  # noqa: SIM110
        if type(x) is complex or getattr(x, "dtype", None) in COMPLEX:
            return True
    return False


def _inexact(*args: Any, **_: Any) -> bool:
    return any(x.dtype.is_floating_point if isinstance(x, Tensor) else type(x) is float for x in args) or _complex(
        *args
    )


def _half(*args: Any, **_: Any) -> bool:
    return any(isinstance(x, Tensor) and x.dtype in HALVES for x in args)


def _scaled(x: Any, other: Any, *, alpha: complex = 1, **_: Any) -> bool:
    """Both loops fuse the product with the sum, except in half types, and where the scalar one hoists it."""
    if alpha == 1 or alpha == -1 or not _inexact(x, other):
        return False
    alike = isinstance(x, Tensor) and isinstance(other, Tensor) and x.shape == other.shape
    return not (alike and other.is_contiguous() and other.numel() > 1) or _half(x, other) or _complex(x, other)


def _product(x: Any, other: Any, **_: Any) -> bool:
    """A lone integer, such as the length of a batch's only row, is not rounded to a half type as several are."""
    if isinstance(other, Tensor) and not other.dtype.is_floating_point and other.dim() and _half(x):
        return other.numel() == 1 or 0 in other.stride() or _complex(other)
    return _complex(x, other)


def _quotient(x: Any, other: Any, **_: Any) -> bool:
    """In half types, a quotient by a lone value is made whole in float32, and others after rounding."""
    return _half(x, other) or _complex(x, other)


def _power(x: Tensor, exponent: complex, **_: Any) -> bool:
    if _complex(x, exponent):
        return True
    return _half(x) if exponent == -0.5 else exponent not in _PLAIN_POWERS and _inexact(x, exponent)


# From `maximum` to `softshrink`, the loops differ only in the sign of a zero or at the ends of the range.
_DEPENDS: dict[str, Test] = {
    **dict.fromkeys(["atan2", "atanh", "cosh", "sinh", "exp2", "hypot", "igamma", "igammac", "logit"], _any_call),
    **dict.fromkeys(["logaddexp", "logaddexp2", "pow.Scalar", "pow.Tensor_Tensor"], _inexact),
    **dict.fromkeys(["maximum", "minimum", "clamp.Tensor", "clamp_min.Tensor", "clamp_max.Tensor"], _inexact),
    **dict.fromkeys(["fmod.Tensor", "remainder.Tensor", "lerp.Tensor", "softshrink"], _inexact),
    **dict.fromkeys(["abs", "angle", "sgn", "addcmul", "addcdiv", "lerp.Scalar"], _complex),
    **dict.fromkeys(["rsqrt", "special_i0e"], _half),
    **dict.fromkeys(["add.Tensor", "sub.Tensor"], _scaled),
    **dict.fromkeys(["mul.Tensor", "div.Tensor"], _product),
    **dict.fromkeys(["div.Tensor_mode", "floor_divide"], _quotient),
    **dict.fromkeys(["pow.Tensor_Scalar"], _power),
}
# Their `out=` must have the result's dtype.
_NO_CASTS = ("softshrink", "lerp.Scalar", "sgn")


def _declare(schema: str, depends: Test) -> None:
    name, _, overload = schema.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")

    def only_if(*args: Any, **options: Any) -> bool:
        return depends(*args, **options) and not in_backward()

    @implements(schema, name="elementwise", across="batches", devices=("CPU",), only_if=only_if, planned=False)
    def serve(*args: Any, out: Tensor | None = None, **options: Any) -> Served:
        if schema == "lerp.Tensor" and _complex(*args):
            # Its vector loop picks a formula by a neighbour's weight.
            refuse("lerp", "with complex weights")
            return None
        return whole_vectors.serve(op, args, options, out, schema not in _NO_CASTS)


for _schema, _depends in _DEPENDS.items():
    _declare(_schema, _depends)


@implements("addcmul", name="elementwise", across="batches", only_if=_complex, planned=False)
def _complex_addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: complex = 1) -> Served:
    """On a GPU, the loop for aligned tensors fuses other products than the strided one."""
    return x + (a * b if value == 1 else a * b * value), "apart"
