"""Scatters, embeddings and sparse products."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from samebits.mode import adapters
from samebits.mode.adapters import Lower
from samebits.mode.tables.entry import COMPRESSED, COO, Override, always
from samebits.ops.indexing import embeddings, lowering


def _forms(
    op: str, lower: Lower, repeats: Callable[..., bool] | None, functional: str = "", out: str = ".out"
) -> Iterator[Override]:
    yield Override(op, f"{op}{functional}", adapters.functional(lower), native_repeats=repeats)
    yield Override(op, f"{op}_{functional}", adapters.in_place(lower), native_repeats=repeats)
    yield Override(op, f"{op}{out}", adapters.into_out(lower), native_repeats=repeats)


def _of_numbers(input: torch.Tensor, *_: object, **__: object) -> bool:
    """Under the flag, PyTorch's `index_add` fails for bool."""
    return input.dtype != torch.bool


def _adds(*args: object, reduce: str | None = None, **_: object) -> bool:
    return (reduce or args[4]) in ("add", "sum", "mean")


def _bags_add(*args: object) -> bool:
    return args[7] != embeddings.BAG_MAX


ENTRIES = (
    *_forms("index_add", lowering.index_add, _of_numbers),
    *_forms("index_copy", lowering.index_copy, always),
    *_forms("index_reduce", lowering.index_reduce, None),
    *_forms("scatter", lowering.scatter, always, ".src", ".src_out"),
    *_forms("scatter", lowering.scatter, _adds, ".reduce", ".reduce_out"),
    *_forms("scatter_add", lowering.scatter_add, always),
    *_forms("scatter_reduce", lowering.scatter_reduce, _adds, ".two", ".two_out"),
    Override("index_put", "_index_put_impl_", adapters.index_put_, replay=False, native_repeats=always),
    Override("put", "put_", adapters.put_, on_cpu="always"),
    Override("index_select", "index_select", adapters.index_select, replay=False, native_repeats=always),
    Override("gather", "gather", adapters.gather, replay=False, native_repeats=always),
    Override(
        "embedding_backward",
        "embedding_dense_backward",
        adapters.segment_sum(embeddings.embedding_backward),
        native_repeats=always,
    ),
    Override(
        "embedding_bag_backward",
        "_embedding_bag_dense_backward",
        adapters.segment_sum(embeddings.embedding_bag_backward),
        native_repeats=_bags_add,
    ),
    *(
        Override("sparse_mm", schema, adapter, layout)
        for layout in (COO, COMPRESSED)
        for schema, adapter in (
            ("mv", adapters.mv),
            ("mm", adapters.mm),
            ("mm.out", adapters.mm),
            ("addmm", adapters.addmm),
            ("addmm.out", adapters.addmm),
        )
    ),
    Override("sparse_mm", "addmm_", adapters.addmm_, COO),
    Override("sparse_mm", "hspmm", adapters.hspmm, COO, replay=False),
    Override("sparse_mm", "hspmm.out", adapters.hspmm, COO, replay=False),
    Override("sparse_mm", "addmv.out", adapters.addmv, COMPRESSED),
    Override("sparse_mm", "bmm", partial(adapters.mm, rank=3), COO),
    Override("sparse_mm", "bmm.out", partial(adapters.mm, rank=3), COO),
    Override("sparse_mm", "bmm.out", partial(adapters.mm, rank=3), COMPRESSED, "never"),
    Override("sparse_mm", "baddbmm.out", partial(adapters.addmm, rank=3), COMPRESSED, "never"),
)
