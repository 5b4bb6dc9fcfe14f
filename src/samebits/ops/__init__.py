"""Repeatable ops by name, with PyTorch's signatures and autograd. They need no mode."""

from samebits.ops.causal_conv import causal_conv1d
from samebits.ops.embeddings import embedding, embedding_shard
from samebits.ops.grouped import grouped_mm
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
from samebits.ops.routing import router_topk, routing_map
from samebits.ops.sparse import addmm, addmv, mm, mv, to_dense
from samebits.ops.tokens import TokenPlan, permute_tokens, unpermute_tokens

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
