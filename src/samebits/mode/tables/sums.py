"""Scatters, embeddings and sparse products."""

from collections.abc import Iterator
from functools import partial

from samebits.mode import adapters
from samebits.mode.adapters import Lower
from samebits.mode.tables.entry import COMPRESSED, COO, Override
from samebits.ops import embeddings, lowering


def _forms(op: str, lower: Lower, functional: str = "", out: str = ".out") -> Iterator[Override]:
    yield Override(op, f"{op}{functional}", adapters.functional(lower))
    yield Override(op, f"{op}_{functional}", adapters.in_place(lower))
    yield Override(op, f"{op}{out}", adapters.into_out(lower))


ENTRIES = (
    *_forms("index_add", lowering.index_add),
    *_forms("index_copy", lowering.index_copy),
    *_forms("index_reduce", lowering.index_reduce),
    *_forms("scatter", lowering.scatter, ".src", ".src_out"),
    *_forms("scatter", lowering.scatter, ".reduce", ".reduce_out"),
    *_forms("scatter_add", lowering.scatter_add),
    *_forms("scatter_reduce", lowering.scatter_reduce, ".two", ".two_out"),
    Override("index_put", "_index_put_impl_", adapters.in_place(adapters.lower_index_put)),
    Override("put", "put_", adapters.put_, on_cpu="always"),
    Override("index_select", "index_select", adapters.index_select, replay=False),
    Override("gather", "gather", adapters.gather, replay=False),
    Override("embedding_backward", "embedding_dense_backward", adapters.segment_sum(embeddings.embedding_backward)),
    Override(
        "embedding_bag_backward",
        "_embedding_bag_dense_backward",
        adapters.segment_sum(embeddings.embedding_bag_backward),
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
