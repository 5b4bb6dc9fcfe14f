"""A fused multiply-add and the elementary functions in plain torch, for float32 and float64 tensors on any device."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import BITS
from samebits.ops._core.elementary import functions
from samebits.ops._core.elementary.terms import Term, steps_of

# Elements at a time, since every step's result is kept.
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
    "where": torch.where,
    "fma": multiply_add,
    "bits": lambda x: x.view(BITS[x.element_size()]),
    "as_real": lambda x: x.view(torch.float64 if x.dtype == torch.int64 else torch.float32),
    "to_real": lambda x: x.to(torch.float64 if x.dtype == torch.int64 else torch.float32),
}


def evaluate(function: Callable[..., Term], *inputs: Tensor) -> Tensor:
    """A function of `Term`s, on tensors of one dtype that broadcast."""
    inputs = torch.broadcast_tensors(*inputs)
    like = inputs[0]
    assert like.dtype in (torch.float32, torch.float64), like.dtype
    steps, dtypes = steps_of(function, like.dtype == torch.float64), {"integer": BITS[like.element_size()]}
    # On the device, since a GPU divides by a number from the host through its reciprocal.
    constants = {
        at: like.new_full((), step.value, dtype=dtypes.get(step.kind))
        for at, step in enumerate(steps)
        if step.op == "constant"
    }
    results = []
    for parts in zip(*(x.reshape(-1).split(_AT_ONCE) for x in inputs), strict=True):
        values = constants | dict(enumerate(parts))
        for at, step in enumerate(steps):
            if at not in values:
                values[at] = _OPS[step.op](*(values[place] for place in step.operands))
        results.append(values[len(steps) - 1])
    return torch.cat(results).view(like.shape)


exp = partial(evaluate, functions.exp)
log = partial(evaluate, functions.log)
expm1 = partial(evaluate, functions.expm1)
log1p = partial(evaluate, functions.log1p)
tanh = partial(evaluate, functions.tanh)
sigmoid = partial(evaluate, functions.sigmoid)
