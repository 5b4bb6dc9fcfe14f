"""Delivers a result to `out=` or in place, with PyTorch's rules."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.runtime.dispatch import shares_storage
from samebits.runtime.inspection import is_dense
from samebits.runtime.plans.sizes import needs_python


def writable(target: Tensor, *read: object) -> bool:
    """False where PyTorch refuses to write: the target overlaps itself, or plainly overlaps a tensor being read."""
    steps = target.stride()
    if 0 in steps and any(step == 0 and size > 1 for size, step in zip(target.shape, steps, strict=True)):
        return False
    for other in read:
        if isinstance(other, Tensor):
            if shares_storage(target, other) and _plainly_overlap(target, other):
                return False
        elif isinstance(other, list | tuple) and not writable(target, *other):
            return False
    return True


def _plainly_overlap(a: Tensor, b: Tensor) -> bool:
    if not (is_dense(a) and is_dense(b)):
        return False
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def fits(out: Tensor, like: Tensor) -> bool:
    return out.dtype == like.dtype and out.device == like.device and out.layout == torch.strided


def resized(out: Tensor, shape: Sequence[int]) -> Tensor:
    if out.shape != tuple(shape):
        needs_python("an output that is resized")
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(out.shape)}, which does not "
                f"match the required output shape {list(shape)}. Resize it to zero elements first: out.resize_(0).",
                stacklevel=3,
            )
        out.resize_(shape)
    return out


def deliver(name: str, result: Tensor, out: Tensor | None) -> Tensor:
    """The result of an op by name, in `out` if one was given."""
    if out is None:
        return result
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{name}(): functions with out=... arguments don't support automatic differentiation")
    if not fits(out, result):
        raise RuntimeError(
            f"{name}(): out is {out.dtype} on {out.device}; pass a dense {result.dtype} tensor on {result.device}"
        )
    return resized(out, result.shape).copy_(result)
