"""An embedding and a cross-entropy for a vocabulary that is cut across ranks."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from samebits.distributed.call import Operation
from samebits.distributed.collectives import start_all_reduce
from samebits.distributed.layout import Group, member_group
from samebits.distributed.shards import ShardedModule, own_part
from samebits.errors import UnsupportedError
from samebits.runtime.flags import uncompiled


class VocabParallelEmbedding(ShardedModule):
    """Keeps this rank's `shard` of an embedding's rows. Given the same tokens, each rank gets the whole layer's output.

    Args:
        embedding: The whole layer, the same on every rank. Its values are copied.
        group: The ranks that share the layer.
    """

    def __init__(self, embedding: nn.Embedding, group: Group | None = None) -> None:
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(
                f"VocabParallelEmbedding takes the nn.Embedding to shard, not a {type(embedding).__name__}."
            )
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise UnsupportedError(f"{embedding} has max_norm, scale_grad_by_freq or sparse. Make it without them.")
        super().__init__(embedding.num_embeddings, group)
        self.weight = self._keep(embedding.weight, 0)
        self._size, padding = embedding.num_embeddings, embedding.padding_idx
        self._padding = padding - self.shard.start if padding is not None and padding in self.shard else None

    @uncompiled
    def forward(self, tokens: Tensor) -> Tensor:
        _check_range("token", tokens, (tokens >= 0) & (tokens < self._size), self._size)
        index, mine = _own(tokens, self.shard)
        rows = nn.functional.embedding(index, self.weight, self._padding)
        return _FromOwner.apply(rows, mine[..., None], self.group)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, shard={self.shard}"


class _FromOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, mine: Tensor, group: Group) -> Tensor:
        ctx.save_for_backward(mine)
        # Adding -0 changes no value, not even -0.
        out = torch.where(mine, rows, -0.0)
        start_all_reduce(out, Operation("sum"), group, async_op=False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.where(ctx.saved_tensors[0], grad, 0.0), None, None


@uncompiled
def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    vocab_size: int,
    group: Group | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits whose last dimension is cut as a `ColumnParallelLinear` cuts it.

    `target` is the same on every rank, and so is the loss: float32, or float64 for such logits. The other arguments
    are those of `torch.nn.functional.cross_entropy`. Ranks exchange four numbers for each token.
    """
    group = member_group(group, "vocab_parallel_cross_entropy")
    shard = own_part(vocab_size, group, "vocab_parallel_cross_entropy")
    if logits.shape != (*target.shape, len(shard)):
        raise ValueError(
            f"The logits have the shape {list(logits.shape)}. For targets of {list(target.shape)} and this rank's "
            f"{shard} of the vocabulary, it must be {[*target.shape, len(shard)]}."
        )
    if target.dtype not in (torch.int64, torch.int32) or not logits.is_floating_point():
        raise TypeError(f"Got {logits.dtype} logits and {target.dtype} targets. Give floats, and int64 class numbers.")
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"reduction is {reduction!r} and label_smoothing {label_smoothing}. "
            'Give "mean", "sum" or "none", and a number from 0 to 1.'
        )
    counted = target != ignore_index
    _check_range("target", target, ~counted | ((target >= 0) & (target < vocab_size)), vocab_size)
    losses = _CrossEntropy.apply(logits, target.long(), shard, vocab_size, label_smoothing, group)
    losses = torch.where(counted, losses, 0.0)
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, shard: range, size: int, smoothing: float, group: Group
    ) -> Tensor:
        peak, sums = _statistics(logits, target, shard, smoothing > 0)
        highest = peak.clone()
        start_all_reduce(highest, Operation("max"), group, async_op=False)
        sums[0] *= (peak - highest).exp()
        start_all_reduce(sums, Operation("sum"), group, async_op=False)
        log_total = sums[0].log()
        ctx.save_for_backward(logits, target, highest, log_total)
        ctx.options = shard, size, smoothing
        # Large logits cancel before the logarithm is added, which keeps its digits.
        losses = highest - sums[1] + log_total
        return (1 - smoothing) * losses + smoothing * (highest - sums[2] / size + log_total) if smoothing else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None, None


# These two are the only passes over the logits, and neither communicates.
def _statistics(logits: Tensor, target: Tensor, shard: range, with_sum: bool) -> tuple[Tensor, Tensor]:
    """Each token's peak logit here. Then, stacked: the sum of exp(logit - peak), the target's logit, the sum of all."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    peak = logits.amax(-1).to(wide)
    # A shard may be masked out whole.
    exps = (logits - peak.masked_fill(peak == -math.inf, 0)[..., None]).exp_().sum(-1)
    index, mine = _own(target, shard)
    picked = torch.where(mine, logits.gather(-1, index[..., None])[..., 0], 0.0).to(wide)
    return peak, torch.stack([exps, picked, *([logits.sum(-1, dtype=wide)] if with_sum else [])])


def _gradient(
    grad: Tensor, logits: Tensor, target: Tensor, highest: Tensor, log_total: Tensor,
    shard: range, size: int, smoothing: float,
) -> Tensor:  # fmt: skip
    result = (logits - highest[..., None]).sub_(log_total[..., None]).exp_()
    if smoothing:
        result -= smoothing / size
    index, mine = (each[..., None] for each in _own(target, shard))
    result.scatter_(-1, index, result.gather(-1, index) - mine.to(result.dtype) * (1 - smoothing))
    return result.mul_(grad[..., None]).to(logits.dtype)


def _own(tokens: Tensor, shard: range) -> tuple[Tensor, Tensor]:
    """A place in the shard for each token, and whether it is that token's own."""
    return (tokens - shard.start) % len(shard), (tokens >= shard.start) & (tokens < shard.stop)


def _check_range(what: str, values: Tensor, valid: Tensor, size: int) -> None:
    """No rank would own such a value, so it would count as zero in silence."""
    if not values.is_cpu:
        torch._assert_async(valid.all(), f"samebits: a {what} is outside the vocabulary of {size}.")
    elif not valid.all():
        raise IndexError(f"The {what} {int(values[~valid][0])} is outside the vocabulary. Give 0 to {size - 1}.")
