"""A call with its inputs drawn, which is what a sample builds."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from samebits.errors import SamebitsError
from samebits.runtime import inspection, level


@dataclass
class Axis:
    """Where one dimension lies in each argument of a call, and in its results. None is for a value that lacks it."""

    # Arguments at the end that lack it may be left out.
    args: tuple[int | None, ...]
    # One for all results, or one for each.
    results: int | tuple[int | None, ...] | None
    # What padding holds: one value for all arguments, or one for each.
    fill: float | tuple[float, ...] = 0


@dataclass
class Call:
    """`fn(*args)`, and if `backward` the gradients of the arguments that require grad. It changes no argument."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    backward: bool = False
    # The result's gradient, or what draws it from the first result. None suits a loss.
    upstream: Tensor | Callable[[Tensor], Tensor] | None = torch.randn_like
    # For tests: whether to compare the result beside the gradients, and whether the sign of a zero is defined.
    with_result: bool = False
    signed_zeros: bool = True
    # For tests across batches: the dimension whose rows are independent, and one that may be padded at either end.
    rows: Axis | None = None
    padded: Axis | None = None
    # For `probe`: whether the call can run on the CPU too.
    cpu_control: bool = True
    # For `bench`: whether to compile `fn`, and the bytes that it must move, if not those of its arguments and results.
    compiled: bool = False
    least_bytes: int | None = None

    def __call__(self) -> Any:
        result = self.fn(*self.args)
        return self.gradients(result) if self.backward else result

    def leaves(self) -> list[Tensor]:
        return [x for x in self.args if getattr(x, "requires_grad", False)]

    def gradients(self, result: Tensor) -> tuple[Tensor, ...]:
        if callable(self.upstream):
            self.upstream = self.upstream(result.detach())
        return torch.autograd.grad(result, self.leaves(), self.upstream)


def forward(fn: Callable[..., Any], *args: Any, **fields: Any) -> Call:
    return Call(fn, args, **fields)


def backward(fn: Callable[..., Any], *args: Any, leaves: int = 1, **fields: Any) -> Call:
    """With the gradients of the first `leaves` arguments."""
    for x in args[:leaves]:
        x.requires_grad_()
    return Call(fn, args, True, **fields)


def either(ours: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that exists by name only: ours under the mode, and outside it the plain PyTorch that it replaces."""
    return lambda *args, **options: (ours if level.current else plain)(*args, **options)


def bytes_of(*tensors: Tensor) -> int:
    """An expanded tensor counts once."""
    parts = [p for x in tensors for p in (inspection.sparse_parts(x).values() if inspection.is_sparse(x) else [x])]
    return sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in parts)


class Unavailable(SamebitsError):
    """This machine lacks something that a call needs."""


def needed(package: str) -> Any:
    """A package that samebits itself does without."""
    if find_spec(package) is None:
        raise Unavailable(f"this needs {package}: pip install {package.replace('_', '-')}")
    return import_module(package)
