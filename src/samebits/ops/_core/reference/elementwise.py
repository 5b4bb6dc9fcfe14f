"""A formula on broadcast operands. They are converted to one width, and each result is rounded from it."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.elementary.terms import Formula
from samebits.ops._core.reference.elementary import evaluate_all

Operand = Tensor | float
# What the kernels have room for.
MOST_RESULTS, MOST_INPUTS, MOST_DIMS = 3, 8, 4


class Walk(NamedTuple):
    """How a kernel visits the elements: sizes, and the strides of each output and input tensor, the fastest first."""

    elements: int
    sizes: list[int]
    strides: list[list[int]]

    def packed(self) -> list[int]:
        """The strides of a tensor that is contiguous in this order."""
        return [*accumulate(self.sizes[:-1], mul, initial=1)]


def run(formula: Formula, wide: bool, outputs: list[Tensor], inputs: list[Operand], walk: Walk) -> None:
    real, like = torch.float64 if wide else torch.float32, outputs[0]
    tensors = (x.detach() if isinstance(x, Tensor) else like.new_full((), x, dtype=torch.float64) for x in inputs)
    for out, result in zip(outputs, evaluate_all(formula, *(x.to(real) for x in tensors)), strict=True):
        # To a half type through float32, as on x86.
        out.detach().copy_(result if out.dtype == torch.float64 else result.float())
