"""A step of an optimizer for many tensors, in plain torch."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from samebits.ops._core.reference.elementary import evaluate_all
from samebits.ops.optim import formulas

Kind = Literal["adam", "sgd"]
# A weight, its gradient and its states. They have one shape and the same strides, with no gaps or overlaps.
Row = Sequence[Tensor]
MOST_STATES, MOST_RATES, MOST_NUMBERS = 3, 3, 7


def update(kind: Kind, rows: list[Row], rates: Sequence[Tensor], numbers: Sequence[float], skip: Tensor | None) -> None:
    """Apply a formula in place, unless `skip` holds something other than 0. The rows have the same dtypes.

    The formula takes a row, the row's element of each of `rates`, and `numbers`, all in the rates' dtype. A state that
    the rows lack counts as 0. Each result is rounded once.
    """
    formula, wide = getattr(formulas, kind), rates[0].dtype
    missing = formula.__code__.co_argcount - len(rows[0]) - len(rates) - len(numbers)
    zeros, constants = [rates[0].new_zeros(())] * missing, [rates[0].new_full((), x) for x in numbers]
    for at, (weight, gradient, *states) in enumerate(rows):
        values = [x.to(wide) for x in (weight, gradient, *states)]
        results = evaluate_all(formula, *values, *zeros, *(rate[at] for rate in rates), *constants)
        for old, new in zip((weight, *states), results, strict=False):
            old.copy_(new if skip is None else torch.where(skip.view(()) == 0, new, old))
