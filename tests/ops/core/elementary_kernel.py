"""Calls each elementary function from Triton."""

import triton.language as tl

from samebits.ops._core.kernels.elementary import exp, expm1, log, log1p, sigmoid, tanh
from samebits.ops._core.kernels.launch import Kernel


@Kernel
def every_function(out, x, count: tl.int64, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    values = tl.load(x + at, inside)
    results = exp(values), expm1(values), log(values), log1p(values), tanh(values), sigmoid(values)
    for row in tl.static_range(6):
        tl.store(out + row * count + at, results[row], inside)
