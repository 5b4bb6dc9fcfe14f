"""Across hardware, gives one derivative to the ops for which PyTorch's depends on the release or the device.

Each op is written with others whose derivatives never changed, so second derivatives, forward mode and `vmap` work.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits.catalog import grouping
from samebits.ops._core.native import wants_native
from samebits.ops._core.refusing import refuse
from samebits.ops.norms import groups
from samebits.runtime import dispatch, level
from samebits.runtime.level import Level
from samebits.runtime.plans.sizes import needs_python

_LOG_OF_10 = 2.302585092994046


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """An element on a bound has no gradient, as from torch 2.14. Earlier it had all of it."""
    values = x.detach()
    clamped = values.clamp(low, high)
    inside = values < high if low is None else values > low if high is None else (values > low) & (values < high)
    return torch.where(inside, x, clamped)


def _clamp_by_tensors(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor | None:
    """An element on a bound shares its gradient with the bound."""
    if low is None and high is None:
        return None
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _without_nan(extreme: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Equal elements share the gradient, and a NaN gets it only from another."""
    return torch.where(b.isnan(), a, torch.where(a.isnan(), b, extreme(a, b)))


def _log10(x: Tensor) -> Tensor | None:
    """Before torch 2.14 the derivative's constant was one float64 lower."""
    if x.dtype != torch.float64:
        return None
    near = x.log() / _LOG_OF_10
    return torch.where(near.abs() < math.inf, x.detach().log10() - (near.detach() - near), near)


def _trace(x: Tensor) -> Tensor | None:
    """Before torch 2.14 a tall matrix got a gradient off its diagonal."""
    return x.diagonal().sum() if x.dim() == 2 else None


def _determinant(x: Tensor) -> Tensor | None:
    """Through its logarithm, whose derivative rounds alike in every release."""
    value: Tensor = torch.linalg.det(x.detach())
    if (value == 0).any():
        refuse("The gradient of aten.linalg_det", "where it is 0")
        return None
    logarithm = torch.linalg.slogdet(x).logabsdet
    factor: Tensor = (logarithm - logarithm.detach()).exp()
    return factor * value


def _with_mean(spread: Callable[..., Tensor], x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    """So that the mean has the derivative of `_averaging`."""
    return spread(x, dim, **options), x.mean(dim, options.get("keepdim", False))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "clamp.Tensor": _clamp_by_tensors,
    "clamp_min.Tensor": _clamp_by_tensors,
    "clamp_max.Tensor": lambda x, high: _clamp_by_tensors(x, None, high),
    "fmax": functools.partial(_without_nan, torch.maximum),
    "fmin": functools.partial(_without_nan, torch.minimum),
    "log10": _log10,
    "trace": _trace,
    "linalg_det": _determinant,
    "native_group_norm": groups.differentiably,
    "var_mean.correction": functools.partial(_with_mean, torch.var),
    "std_mean.correction": functools.partial(_with_mean, torch.std),
}
# A GPU multiplies their gradient by a mask, which makes -0.0 and NaN where a CPU leaves 0.0.
_PICKING_ONE = ("max", "min", "median", "nanmedian")


@functools.cache
def install() -> None:
    wraps: dict[str, Callable[..., dispatch.Kernel]] = {"mean": _averaging, "mean.dim": _averaging}
    wraps |= {schema: functools.partial(_masking, schema) for schema in _PICKING_ONE}
    for schema, formula in _FORMULAS.items():
        for form, kind in dispatch.forms(schema).items():
            # A name with an underscore before it is another op.
            if kind != "out" and not form.startswith("_"):
                wraps[form] = functools.partial(_rewriting, formula, kind == "in-place")
    for schema, wrap in wraps.items():
        for device in grouping.DEVICES:
            dispatch.override(schema, f"Autograd{device}", wrap, planned_from=Level.HARDWARE)


def _applies(args: tuple[Any, ...]) -> bool:
    tensors = [x for x in args if isinstance(x, Tensor)]
    if level.current < Level.HARDWARE or wants_native.is_set() or not any(map(_is_differentiated, tensors)):
        return False
    needs_python("a node for autograd")
    return bool(args[0].numel()) and not any(x.is_complex() for x in tensors)


def _is_differentiated(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(x).tangent is not None


def _rewriting(formula: Callable[..., Tensor | None], in_place: bool, below: dispatch.Kernel) -> dispatch.Kernel:
    def kernel(keys: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        if not _applies((x, *args)) or (result := formula(x.clone() if in_place else x, *args, **options)) is None:
            return below(keys, x, *args, **options)
        if in_place and (result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype)):
            return below(keys, x, *args)  # which raises
        return x.copy_(result) if in_place else result

    return kernel


def _masking(op: str, below: dispatch.Kernel) -> dispatch.Kernel:
    def kernel(keys: Any, x: Tensor) -> Any:
        if not _applies((x,)):
            return below(keys, x)
        values = x.detach()
        picked = getattr(torch, op)(values)
        return below(keys, torch.where((values == picked) | (values.isnan() & picked.isnan()), x, values))

    return kernel


def _averaging(below: dispatch.Kernel) -> dispatch.Kernel:
    """A mean's gradient is divided and then expanded, as from torch 2.16. The order shows in second derivatives."""

    def kernel(keys: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        applies, mean = _applies((x,)), below(keys, x, *args, **options)
        if applies and x.dim() and mean.grad_fn is not None:
            dims = {dim % x.dim() for dim in (args[0] if args else None) or range(x.dim())}
            mean.grad_fn.register_hook(functools.partial(_spread, dims))
        return mean

    return kernel


def _spread(dims: set[int], found: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Tensor] | None:
    if found[0] is None or not torch.is_grad_enabled():
        return None
    shape = found[0].shape
    share = given[0] / math.prod(shape[dim] for dim in dims)
    return (share.reshape([1 if dim in dims else size for dim, size in enumerate(shape)]).to(found[0]).expand(shape),)
