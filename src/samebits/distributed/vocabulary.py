"""An embedding and a cross-entropy for a vocabulary that is cut across ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from samebits.distributed.call import Operation
from samebits.distributed.collectives import start_all_reduce
from samebits.distributed.layout import Group, member_group
from samebits.distributed.shards import ShardedModule, own_part
from samebits.errors import UnsupportedError
from samebits.ops.indexing.embeddings import embedding_shard
from samebits.ops.losses.logits import checked_objective, differentiate, measure, reduced, refuse_second_derivative
from samebits.ops.losses.reference.cross_entropy import Objective, losses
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
        self._size, self._padding = embedding.num_embeddings, embedding.padding_idx

    @uncompiled
    def forward(self, tokens: Tensor) -> Tensor:
        _check_range(tokens, self._size)
        rows = embedding_shard(tokens, self.weight, self.shard.start, padding_idx=self._padding)
        return _FromOwner.apply(rows, self.group)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, shard={self.shard}"


class _FromOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.mark_dirty(rows)
        start_all_reduce(rows.detach(), Operation("sum"), group, async_op=False)
        return rows

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None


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
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits whose last dimension is cut as a `ColumnParallelLinear` cuts it.

    `target` is the same on every rank, and so is the loss: float32, or float64 for such logits. The other arguments
    are those of `samebits.ops.fused_cross_entropy`. Ranks exchange four numbers for each token.
    """
    group = member_group(group, "vocab_parallel_cross_entropy")
    shard = own_part(vocab_size, group, "vocab_parallel_cross_entropy")
    if logits.shape != (*target.shape, len(shard)):
        raise ValueError(
            f"The logits have the shape {list(logits.shape)}. For targets of {list(target.shape)} and this rank's "
            f"{shard} of the vocabulary, it must be {[*target.shape, len(shard)]}."
        )
    objective = checked_objective(logits, target, vocab_size, ignore_index, reduction, label_smoothing, z_loss)
    rows = logits.reshape(-1, len(shard))
    each = _CrossEntropy.apply(rows, target.reshape(-1), objective._replace(start=shard.start), group)
    return reduced(each, target, objective.ignored, reduction)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, objective: Objective, group: Group) -> Tensor:
        statistics = measure(logits, target, *objective)[1]
        peak, own_peak = statistics[0], statistics[0].clone()
        start_all_reduce(peak, Operation("max"), group, async_op=False)
        statistics[1] *= (own_peak - peak).exp()
        start_all_reduce(statistics[1 : 4 if objective.smoothing else 3], Operation("sum"), group, async_op=False)
        ctx.save_for_backward(logits, target, statistics)
        ctx.objective = objective
        return losses(statistics, target, objective)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("vocab_parallel_cross_entropy", grad)
        return differentiate(*ctx.saved_tensors, grad, *ctx.objective), None, None, None


def _check_range(tokens: Tensor, size: int) -> None:
    """No rank would own such a token, so it would give zeros in silence."""
    valid = (tokens >= 0) & (tokens < size)
    if not tokens.is_cpu:
        torch._assert_async(valid.all(), f"samebits: a token is outside the vocabulary of {size}.")
    elif not valid.all():
        raise IndexError(f"The token {int(tokens[~valid][0])} is outside the vocabulary. Give 0 to {size - 1}.")
