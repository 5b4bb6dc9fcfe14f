"""A fused multiply-add and formulas in plain torch, for float32 and float64 tensors on any device."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.dtypes import BITS
from samebits.ops._core.elementary import functions
from samebits.ops._core.elementary.terms import Formula, trace

# Elements at a time, to stay in the cache.
_AT_ONCE = 1 << 15


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c, broadcast. It is rounded once in float32, as by an FMA instruction, and twice in float64."""
    if c.dtype == torch.float64:
        return a * b + c
    # The product is exact in float64. The sum is rounded to odd, after which rounding to float32 is as good as direct.
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    # Beside an infinity the error is NaN, and neither comparison holds.
    direction = error * total
    inward, outward = direction < 0, direction > 0
    return ((total.view(torch.int64) - inward.long()) | (inward | outward)).view(torch.float64).float()


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded. PyTorch's is on a GPU, but on a CPU it may be MKL's."""
    if not x.is_cpu:
        return x.sqrt()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.asarray(np.sqrt(x.numpy(force=True))))


_OPS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    ">": operator.gt,
    "==": operator.eq,
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "~": operator.invert,
    "sqrt": sqrt,
    "where": torch.where,
    "fma": multiply_add,
    "bits": lambda x: x.view(BITS[x.element_size()]),
    "as_real": lambda x: x.view(torch.float64 if x.dtype == torch.int64 else torch.float32),
    "to_real": lambda x: x.to(torch.float64 if x.dtype == torch.int64 else torch.float32),
}


def evaluate(formula: Formula, *inputs: Tensor) -> Tensor:
    """A formula with one result, on tensors of one dtype that broadcast."""
    (result,) = evaluate_all(formula, *inputs)
    return result


def evaluate_all(formula: Formula, *inputs: Tensor) -> list[Tensor]:
    inputs = torch.broadcast_tensors(*inputs)
    like = inputs[0]
    assert like.dtype in (torch.float32, torch.float64), like.dtype
    steps, _, results = trace(formula, like.dtype == torch.float64)
    dtypes = {"integer": BITS[like.element_size()]}
    # On the device, since a GPU divides by a number from the host through its reciprocal.
    constants = {
        at: like.new_full((), step.value, dtype=dtypes.get(step.kind))
        for at, step in enumerate(steps)
        if step.op == "constant"
    }
    last_use = {place: at for at, step in enumerate(steps) for place in step.operands if place not in results}
    found = []
    for parts in zip(*(x.reshape(-1).split(_AT_ONCE) for x in inputs), strict=True):
        values = constants | dict(enumerate(parts))
        for at, step in enumerate(steps):
            if step.operands:
                values[at] = _OPS[step.op](*(values[place] for place in step.operands))
                for place in step.operands:
                    if last_use.get(place) == at:
                        values.pop(place, None)
        found.append([values[place].expand_as(parts[0]) for place in results])
    return [torch.cat(pieces).view(like.shape) for pieces in zip(*found, strict=True)]


exp = partial(evaluate, functions.exp)
log = partial(evaluate, functions.log)
expm1 = partial(evaluate, functions.expm1)
log1p = partial(evaluate, functions.log1p)
tanh = partial(evaluate, functions.tanh)
sigmoid = partial(evaluate, functions.sigmoid)
