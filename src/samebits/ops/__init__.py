"""Repeatable ops by name, with PyTorch's signatures and autograd. They need no mode."""

from samebits.ops._core import pickles
from samebits.ops.indexing.embeddings import embedding, embedding_shard
from samebits.ops.indexing.ops import (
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
from samebits.ops.indexing.planning import IndexPlan
from samebits.ops.losses.logits import fused_cross_entropy
from samebits.ops.losses.projection import linear_cross_entropy
from samebits.ops.moe.grouped import grouped_mm
from samebits.ops.moe.routing import router_topk, routing_map
from samebits.ops.moe.tokens import TokenPlan, permute_tokens, unpermute_tokens
from samebits.ops.sequence.causal_conv import causal_conv1d
from samebits.ops.sequence.recurrent import gated_delta_rule, mamba2_scan
from samebits.ops.sparse.ops import addmm, addmv, mm, mv, to_dense

__all__ = [
    "IndexPlan",
    "TokenPlan",
    "addmm",
    "addmv",
    "causal_conv1d",
    "embedding",
    "embedding_shard",
    "fused_cross_entropy",
    "gated_delta_rule",
    "gather",
    "grouped_mm",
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
    "permute_tokens",
    "put",
    "put_",
    "router_topk",
    "routing_map",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "to_dense",
    "unpermute_tokens",
]

pickles.answer_to_stored_names(__name__)
