"""The two walks over [rows, columns] logits that `fused_cross_entropy` makes across hardware.

The logits are float32 or narrower, not empty, and have adjacent columns.
"""

import torch
from torch import Tensor

from samebits.ops._core.reference import elementary
from samebits.ops.reductions.reference.totals import BITS, integer_sum


def peaks_and_sums(peaks: Tensor, sums: Tensor, x: Tensor) -> None:
    """Each row's greatest logit, and the sum of exp(logit - peak) as in softmax. A NaN counts as infinity.

    The peak is never -inf, because a shard may be masked out whole.
    """
    top = x.float().amax(1).nan_to_num(torch.inf, torch.inf, torch.finfo(torch.float32).min)
    peaks.copy_(top.masked_fill(top == 0, 0))
    exps = elementary.exp(x.float() - peaks[:, None])
    sums.copy_((integer_sum(exps.double() * 2.0**BITS) * 2.0**-BITS).masked_fill(top == torch.inf, torch.nan))


def gradient(out: Tensor, x: Tensor, columns: Tensor, counted: Tensor, factors: Tensor) -> None:
    """`factors` is [4, rows]: the peak, what multiplies an exponential, and what is then taken from it, elsewhere and
    in the row's column. A row that is not counted gets zeros. `out` may be `x`.
    """
    peak, share, spread, own = factors[..., None]
    hit = torch.arange(x.size(1), device=x.device) == columns[:, None]
    out.copy_((elementary.exp(x.float() - peak) * share - own.where(hit, spread)).where(counted[:, None], 0))
