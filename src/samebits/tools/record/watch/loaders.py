"""Data loaders: their batches, their settings, and the generator that each pass draws from."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from samebits._patching import Function, Patcher
from samebits.runtime import watching
from samebits.tools.record import current, hooks, state
from samebits.tools.record.watch import torch_draws

_patch = Patcher("recorder", "record batches, and note each loader's settings")
_MOST_PASSES = 10_000


def install() -> None:
    _patch.wrap(*watching.NEXT_BATCH, _next_batch)
    _patch.wrap(*watching.WORKER_LOOP, _worker_loop)
    _patch.wrap(DataLoader, "__init__", _make_loader)
    _patch.wrap(DataLoader, "__iter__", _begin_pass)


def _loading(original: Function, loader: Any) -> Any:
    state.thread.loading += 1
    try:
        return original(loader)
    finally:
        state.thread.loading -= 1


def _begin_pass(original: Function, loader: DataLoader[Any]) -> Any:
    if current.active() is not None:
        generator = loader.generator or torch.default_generator
        workers = "kept" if watching.has_workers_running(loader) else "new" if loader.num_workers else "no"
        with state.unwatched():
            value = f"{torch_draws.torch_state(generator):016x} {workers}"
        subject = "torch" if generator is torch.default_generator else "torch generator"
        hooks.note("pass", hooks.users_line(), subject, value, most=_MOST_PASSES)
    return _loading(original, loader)


def _next_batch(original: Function, iterator: Any) -> Any:
    batch = _loading(original, iterator)
    if (recorder := current.active()) is not None:
        recorder.batch(batch)
    return batch


def _worker_loop(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # A worker runs ahead by as much as timing allows, so only the batches that are consumed count.
    state.thread.loading += 1
    return original(*args, **kwargs)


def _make_loader(original: Function, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    place = hooks.users_line()
    if hooks.session is None or place is None:
        return
    if hooks.session.plan.vary == "workers":
        loader.num_workers = max(loader.num_workers + 1, 2)
        loader.prefetch_factor = loader.prefetch_factor or 2
    hooks.note("loader", place, "", str(loader.num_workers))
    hooks.note("batching", place, "", str(loader.batch_size))
    if loader.persistent_workers:
        hooks.note("persistent", place)
    if loader.num_workers > 1 and not loader.in_order:
        hooks.note("completion", place, "in_order=False")
        loader.in_order = hooks.intervenes("completion", place)
