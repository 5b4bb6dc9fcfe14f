"""Repeatable ops by name, with PyTorch's signatures and autograd. They need no mode."""

from samebits.ops.embeddings import embedding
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
from samebits.ops.planning import IndexPlan
from samebits.ops.recurrent import gated_delta_rule, mamba2_scan
from samebits.ops.sparse import addmm, addmv, mm, mv, to_dense

__all__ = [
    "IndexPlan",
    "addmm",
    "addmv",
    "embedding",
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
