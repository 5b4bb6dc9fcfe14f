"""Repeatable ops by name, with PyTorch's signatures and autograd. They need no mode."""

from samebits.ops.embeddings import embedding, embedding_shard
from samebits.ops.indexing import (
    gather,
    index_add,
    index_add_,
    index_copy,
    index_copy_,
    index_put,
    index_put_,
    index_reduce,
    index_reduce_,
    index_select,
    put,
    put_,
    scatter,
    scatter_,
    scatter_add,
    scatter_add_,
    scatter_reduce,
    scatter_reduce_,
)
from samebits.ops.logits import fused_cross_entropy
from samebits.ops.planning import IndexPlan
from samebits.ops.projection import linear_cross_entropy
from samebits.ops.recurrent import gated_delta_rule, mamba2_scan
from samebits.ops.sparse import addmm, addmv, mm, mv, to_dense

__all__ = [
    "IndexPlan",
    "addmm",
    "addmv",
    "embedding",
    "embedding_shard",
    "fused_cross_entropy",
    "gated_delta_rule",
    "gather",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_put",
    "index_put_",
    "index_reduce",
    "index_reduce_",
    "index_select",
    "linear_cross_entropy",
    "mamba2_scan",
    "mm",
    "mv",
    "put",
    "put_",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "to_dense",
]
