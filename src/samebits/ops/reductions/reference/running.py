"""Running sums and products of contiguous tensors. A result depends on the terms up to its own, and on no padding."""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops.reductions.reference.totals import store
from samebits.ops.reductions.rows import around

Running = Literal["product", "log_sum"]
DIGIT = 32


def digits_of(dtype: torch.dtype) -> int:
    """How many cover the range of float64, or else of float32."""
    return 66 if dtype == torch.float64 else 9


def running_sum(out: Tensor, x: Tensor) -> None:
    """Along a matrix's rows.

    Each term is cut into digits of 32 bits, at fixed powers of two. Each digit's running sum is exact, in integers.
    These are then added in float64, from the highest down.
    """
    wide = x.dtype == torch.float64
    fraction, top, least = (52, 2047, -1074) if wide else (23, 255, -149)
    bits = x.view(torch.int64) if wide else x.float().view(torch.int32).long()
    field = (bits >> fraction) & top
    mantissa = ((bits & ((1 << fraction) - 1)) | ((field > 0).long() << fraction)) * (field != top)
    position, sign, total = field.clamp(min=1) - 1, (bits >> 63) | 1, torch.zeros_like(x, dtype=torch.float64)
    used = position[mantissa != 0]
    for digit in range((int(used.max()) + fraction) // DIGIT, int(used.min()) // DIGIT - 1, -1) if len(used) else ():
        shift = position - digit * DIGIT
        parts = ((mantissa >> (-shift).clamp(0, 63)) << shift.clamp(0, DIGIT)) & ((1 << DIGIT) - 1)
        total += (parts * sign).cumsum(1).double() * 2.0 ** (digit * DIGIT + least)
    # Infinities and NaN add up alike in any order.
    special = x.double().masked_fill(field != top, 0).cumsum(1)
    store(out, torch.where(special == 0, total, special))


def in_order(out: Tensor, x: Tensor, dim: int, kind: Running, each: bool) -> None:
    """Term by term in float64, as on a CPU. `out` takes each running result, or only the last."""
    rows = around(x, dim).cpu().double()
    results = rows.cumprod(-1) if kind == "product" else rows.logcumsumexp(-1)
    store(around(out, dim) if each else out, results if each else results[..., -1])
