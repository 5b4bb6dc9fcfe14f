"""One reduction across ranks: what goes where, and how the ranks' values are combined."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core import backend
from samebits.ops._core.cpu import columns as on_cpu
from samebits.ops._core.native import native
from samebits.ops._core.reference.columns import column_sum, settle_nans
from samebits.ops._core.reference.exact import FORMATS
from samebits.values.bits import packed

ALL_REDUCE, REDUCE, REDUCE_SCATTER = "all_reduce", "reduce", "reduce_scatter_tensor"
# Elements at a time where we have no kernel. The temporaries take dozens of bytes for each.
_PLAIN_AT_ONCE = 1 << 20


class Operation(NamedTuple):
    # "sum", "product", "min" or "max".
    kind: str
    divisor: int = 1
    # What each rank multiplies its own values by first.
    factor: float | Tensor | None = None

    @staticmethod
    def of(op: Any, ranks: int) -> "Operation":
        """From a `ReduceOp`, or one of its constants."""
        name = getattr(getattr(op, "op", op), "name", None)
        if name == "PREMUL_SUM" and isinstance(op, dist.ReduceOp):
            factor: float | Tensor = op.__getstate__()[1]  # type: ignore[index]
            # With a dimension, a float32 factor would widen the products of a narrower type.
            return Operation("sum", factor=factor.reshape(()) if isinstance(factor, Tensor) else factor)
        if name == "AVG":
            return Operation("sum", ranks)
        if name not in ("SUM", "PRODUCT", "MIN", "MAX"):
            raise ValueError(f"Floats can't be reduced by {name or op!r}. Use ReduceOp.SUM, AVG, PRODUCT, MIN or MAX.")
        return Operation(name.lower())

    @property
    def name(self) -> str:
        """As `ReduceOp` has it, in lower case."""
        return "premul_sum" if self.factor is not None else "avg" if self.divisor > 1 else self.kind

    def __str__(self) -> str:
        return self.kind if self.divisor == 1 else f"sum/{self.divisor}"

    def combine(self, out: Tensor, rows: Tensor, first: Tensor | None = None) -> None:
        """Reduce each column, to bits that don't depend on the order of the rows. `first` stands for row 0."""
        native(self._combine, out, rows, first)

    def _combine(self, out: Tensor, rows: Tensor, first: Tensor | None) -> None:
        if self.kind == "sum" and rows.is_cpu:
            on_cpu.column_sum(out, rows, self.divisor, first)
            return
        if first is not None:
            rows[0].copy_(first)
        if self.kind == "sum" and backend.has_kernels(rows):
            backend.pick(column_sum, rows)(out, rows, self.divisor)
            return
        step = max(_PLAIN_AT_ONCE // len(rows), 1)
        for some, columns in zip(out.split(step), rows.split(step, 1), strict=True):
            self._in_plain_torch(some, columns)

    def _in_plain_torch(self, out: Tensor, rows: Tensor) -> None:
        if self.kind == "sum":
            column_sum(out, rows, self.divisor)
            return
        # As integers with these bits flipped, floats are in order, and -0 is below 0. Flipping again undoes it.
        keys = _flipped(rows.view(FORMATS[rows.dtype].integer), rows.dtype)
        if self.kind == "product":
            result, *others = _flipped(keys.sort(0).values, rows.dtype).view(rows.dtype).double()
            for other in others:
                result *= other
        else:
            result = _flipped(keys.amax(0) if self.kind == "max" else keys.amin(0), rows.dtype).view(rows.dtype)
            result.masked_fill_(rows.isnan().any(0), math.nan)
        settle_nans(out.copy_(result))


def _flipped(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(bits < 0, bits ^ FORMATS[dtype].magnitude, bits)


@dataclass
class Call:
    name: str
    output: Tensor
    # A reduce-scatter may have one for each rank.
    input: Tensor | list[Tensor]
    operation: Operation
    # The rank within the group that `reduce` leaves its result on.
    root: int | None = None
    # Whether the caller is known to wait for the result before anything reads it.
    awaited: bool = False

    def __post_init__(self) -> None:
        dtype = self.sources[0].dtype
        if dtype.to_real() not in FORMATS:
            raise UnsupportedError(f"{self.name} can't reduce {dtype}. Convert it to bfloat16 or float32.")
        if dtype.is_complex and self.operation.kind != "sum":
            raise ValueError(f"{self.name} can't take the {self.operation.kind} of complex numbers. Use SUM or AVG.")

    @property
    def sources(self) -> list[Tensor]:
        return self.input if isinstance(self.input, list) else [self.input]

    def __str__(self) -> str:
        """What all ranks must agree on."""
        tensor = self.output
        shape = ", ".join(str(size) for size in tensor.shape if size != 1)
        to = "" if self.root is None else f" to member {self.root}"
        return f"{self.name} ({self.operation}{to}) of {str(tensor.dtype).removeprefix('torch.')}[{shape}]"


def flat_reals(tensor: Tensor) -> Tensor:
    flat = packed(tensor)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
