"""The table of ATen ops that reach our kernels while the switch is on."""

import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.mode import adapters
from samebits.mode.adapters import Adapter, Lower
from samebits.ops import embeddings, lowering
from samebits.ops.sparse_product import one_is_sparse
from samebits.runtime import dispatch, switch
from samebits.runtime.replay import replayed

_DENSE, _COO, _COMPRESSED = "", "Sparse", "SparseCsr"


class Override(NamedTuple):
    op: str  # the name in reports
    schema: str
    adapter: Adapter
    layout: str = _DENSE
    # "always" where PyTorch's CPU kernel varies or refuses too, "never" where it has none.
    on_cpu: Literal["always", "in tests", "never"] = "in tests"
    replay: bool = True  # False where most calls are declined, and declining must be quick


def _forms(op: str, lower: Lower, functional: str = "", out: str = ".out") -> Iterator[Override]:
    yield Override(op, f"{op}{functional}", adapters.functional(lower))
    yield Override(op, f"{op}_{functional}", adapters.in_place(lower))
    yield Override(op, f"{op}{out}", adapters.into_out(lower))


TABLE = (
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
        for layout in (_COO, _COMPRESSED)
        for schema, adapter in (
            ("mv", adapters.mv),
            ("mm", adapters.mm),
            ("mm.out", adapters.mm),
            ("addmm", adapters.addmm),
            ("addmm.out", adapters.addmm),
        )
    ),
    Override("sparse_mm", "addmm_", adapters.addmm_, _COO),
    Override("sparse_mm", "hspmm", adapters.hspmm, _COO, replay=False),
    Override("sparse_mm", "hspmm.out", adapters.hspmm, _COO, replay=False),
    Override("sparse_mm", "addmv.out", adapters.addmv, _COMPRESSED),
    Override("sparse_mm", "bmm", partial(adapters.mm, rank=3), _COO),
    Override("sparse_mm", "bmm.out", partial(adapters.mm, rank=3), _COO),
    Override("sparse_mm", "bmm.out", partial(adapters.mm, rank=3), _COMPRESSED, "never"),
    Override("sparse_mm", "baddbmm.out", partial(adapters.addmm, rank=3), _COMPRESSED, "never"),
)


class _Thread(threading.local):
    inside = False  # our references call the ops that we override


_thread = _Thread()
_lock = threading.Lock()
_installed: set[tuple[str, str]] = set()


def install() -> None:
    """Register the table, once for the life of the process. It does nothing until `switch.on` is set."""
    with _lock:
        for entry in TABLE:
            on_cpu = entry.on_cpu == "always" or (entry.on_cpu == "in tests" and switch.all_on_cpu)
            for device, wanted in (("CUDA", torch.backends.cuda.is_built()), ("CPU", on_cpu)):
                key, always = entry.layout + device, device == "CUDA" or entry.on_cpu == "always"
                if wanted and (entry.schema, key) not in _installed:
                    dispatch.override(entry.schema, key, partial(_kernel, entry, device, always))
                    _installed.add((entry.schema, key))


def _kernel(entry: Override, device: str, always: bool, native: Callable[..., Any]) -> Callable[..., Any]:
    adapter = replayed(entry.adapter) if entry.replay and device == "CUDA" else entry.adapter

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if not (switch.on and (always or switch.all_on_cpu)) or _thread.inside:
            return native(keys, *args, **options)
        _thread.inside = True
        try:
            served = adapter(*args, **options)
        finally:
            _thread.inside = False
        if served is not None:
            switch.count(entry.op, served[1])
            return served[0]
        # PyTorch raises for bad arguments. Under its flag a dense op then repeats or raises; a sparse one may not.
        result = native(keys, *args, **options)
        if entry.layout != _DENSE:
            _refuse_sparse_by_dense(entry.schema, args)
        return result

    return kernel


def _refuse_sparse_by_dense(schema: str, operands: tuple[Tensor, ...]) -> None:
    if not one_is_sparse(*operands[-2:]):
        return
    if torch.is_deterministic_algorithms_warn_only_enabled():
        # In PyTorch's words, so that the mode warns once and lists the op in the report.
        warnings.warn(
            f"sparse {schema} does not have a deterministic implementation, but you set warn_only.", stacklevel=2
        )
        return
    found = ", ".join(f"{x.layout} {x.dtype} {list(x.shape)}" for x in operands)
    raise UnsupportedError(
        f"{schema} does not have a deterministic implementation for these operands ({found}). "
        "Give both factors and the result one dtype and one rank, with a dense result."
    )
