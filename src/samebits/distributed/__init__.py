"""Training on many ranks with bits that depend on neither the topology, the buckets nor the number of ranks."""

from samebits.distributed.accumulation import GradientAccumulator
from samebits.distributed.clipping import clip_grad_norm_
from samebits.distributed.collectives import all_reduce, reduce, reduce_scatter_tensor
from samebits.distributed.drift import assert_in_sync
from samebits.distributed.gathering import gather_by_key
from samebits.distributed.linear import ColumnParallelLinear, RowParallelLinear
from samebits.distributed.models import register
from samebits.distributed.sampling import MicroBatchSampler
from samebits.distributed.vocabulary import VocabParallelEmbedding, vocab_parallel_cross_entropy

__all__ = [
    "ColumnParallelLinear",
    "GradientAccumulator",
    "MicroBatchSampler",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "all_reduce",
    "assert_in_sync",
    "clip_grad_norm_",
    "gather_by_key",
    "reduce",
    "reduce_scatter_tensor",
    "register",
    "vocab_parallel_cross_entropy",
]
