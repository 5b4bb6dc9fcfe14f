"""What a workload is, and the random inputs that workloads are built from."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from samebits.errors import SamebitsError
from samebits.runtime import inspection
from samebits.tools.bench.targets import Target

Call = Callable[[], object]
Law = Literal["uniform", "zipf"]


@dataclass(frozen=True)
class Inputs:
    """Draws inputs on the device."""

    device: torch.device
    scale: float

    def scaled(self, count: int) -> int:
        """For numbers of rows and terms. Widths stay as they are, since they decide which kernel runs."""
        return max(min(count, 8), round(count * self.scale))

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def index(self, count: int, rows: int, law: Law = "uniform") -> Tensor:
        """`count` row numbers. "zipf" is log-uniform: of 100,000 rows, the first takes 6% of all entries."""
        if law == "uniform":
            return torch.randint(rows, (count,), device=self.device)
        return (torch.pow(rows, torch.rand(count, device=self.device)).long() - 1).clamp_(0, rows - 1)


@dataclass(frozen=True)
class Case:
    """A workload with its inputs built."""

    call: Callable[..., object]
    # Each input read once and each output written once. None for whole models.
    least_bytes: int | None = None
    # If given, `call` takes this function, compiled, as its argument.
    to_compile: Callable[..., object] | None = None

    def prepare(self) -> Call:
        """The call for one variant, which shares no compiled code with another's."""
        return self.call if self.to_compile is None else partial(self.call, _compile_afresh(self.to_compile))


Builder = Callable[[Inputs], Case]


def build(target: Target, inputs: Inputs) -> Case:
    builders: dict[str, Builder] = import_module(f"samebits.tools.bench.areas.{target.area}").WORKLOADS
    torch.manual_seed(0)
    return builders[target.workload](inputs)


def needed(package: str) -> Any:
    """A package that samebits itself does without."""
    if find_spec(package) is None:
        raise SamebitsError(f"this needs {package}: pip install {package.replace('_', '-')}")
    return import_module(package)


def bytes_of(*tensors: Tensor) -> int:
    return sum(bytes_of(*inspection.sparse_parts(t).values()) if inspection.is_sparse(t) else t.nbytes for t in tensors)


def with_backward(forward: Callable[[Tensor], Tensor], x: Tensor, upstream: Tensor) -> Call:
    """Forward and backward together, because the deterministic flag reroutes some forwards."""
    x.requires_grad_()
    return lambda: torch.autograd.grad(forward(x), [x], upstream)


def _compile_afresh(function: Callable[..., object]) -> Callable[..., object]:
    def entry(*args: Any) -> object:
        if not torch.compiler.is_compiling():
            raise SamebitsError("torch.compile ran this workload eagerly; unset TORCH_COMPILE_DISABLE and its like")
        return function(*args)

    # Dynamo keeps compiled code on the code object, and its guards can't tell our variants apart.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False)
