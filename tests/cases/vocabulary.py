"""Cross-entropy over a vocabulary, and a shard of its embedding. They exist by name, so PyTorch has its own calls."""

import torch
import torch.nn.functional as F

from samebits import ops
from tests.cases.base import BF16, F16, F32, F64, case


def plain_loss(logits, target, z_loss=0.0, reduction="mean", ignore_index=-100, **options):
    rows, flat = logits.reshape(-1, logits.size(-1)), target.reshape(-1).long()
    counted = flat != ignore_index
    each = F.cross_entropy(rows, flat, reduction="none", ignore_index=ignore_index, **options)
    each = each + z_loss * (rows.logsumexp(1) * counted).square() if z_loss else each
    if reduction == "none":
        return each.view(target.shape)
    return each.sum() / counted.sum() if reduction == "mean" else each.sum()


def targets(draw, rows, classes):
    target = draw.index(rows, size=classes, skewed=False)
    target[0], target[1] = classes - 1, -100
    return target


ROWS, OVERWRITE = "fused_cross_entropy/rows", "fused_cross_entropy/overwrite"
BOTH = {"label_smoothing": 0.1, "z_loss": 0.01}


@case("cross-entropy of several steps", ROWS, False, sample=True, classes=4104, dtype=BF16)
@case("cross-entropy smoothed, odd width", ROWS, False, classes=37, reduction="sum", **BOTH)
@case("cross-entropy in place", OVERWRITE, False, sample=True, classes=1032, dtype=F32, **BOTH)
@case("cross-entropy in place, float16", OVERWRITE, False, classes=37, dtype=F16)
def _(draw, classes, dtype=F64, **options):
    logits, target = draw.values(3, classes, dtype=dtype).requires_grad_(), targets(draw, 3, classes)
    if draw.wide:
        loss = plain_loss(logits, target, **options)
    else:
        loss = ops.fused_cross_entropy(logits * 1, target, overwrite_logits=dtype in (F32, F16), **options)
    (grad,) = torch.autograd.grad(loss * 2, logits)
    return torch.cat([loss.detach().to(grad.dtype).view(1) / 16, grad.flatten()])


@case("projected cross-entropy", "linear_cross_entropy/chunks", False)
def _(draw):
    x, weight, target = draw.values(4, 8).requires_grad_(), draw.values(40, 8).requires_grad_(), targets(draw, 4, 40)
    loss = (
        plain_loss(x @ weight.T, target, **BOTH) if draw.wide else ops.linear_cross_entropy(x, weight, target, **BOTH)
    )
    return torch.cat(torch.autograd.grad(loss * 3, (x, weight)))


@case("embedding shard", "embedding_backward/shard")
def _(draw):
    # Row 20 has several chunks, and so do the tokens of the other shards.
    tokens, table = draw.index(1600, size=40), draw.values(40, 16).requires_grad_()
    if draw.wide:
        rows = F.embedding(tokens, table, 19)
    else:
        rows = ops.embedding_shard(tokens, table[18:21], 18, padding_idx=19)
    return torch.autograd.grad(rows, table, draw.values(1600, 16))[0][18:21]
