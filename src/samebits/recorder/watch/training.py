"""The outline of a training loop: batches, losses, optimizer steps, checkpoints, and results that leave torch."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from samebits.mode.launch.children import wrap
from samebits.recorder import places, state
from samebits.recorder.memory import tensors_in
from samebits.recorder.watch import torch_draws
from samebits.runtime import graphs, watching
from samebits.runtime.flags import guard_cudnn_benchmark, uncompiled

if TYPE_CHECKING:
    from samebits.recorder.recording import Recorder

Function = Callable[..., Any]
_OBJECT_COLLECTIVES = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)


@cache
def install() -> None:
    state.is_compiling = torch.compiler.is_compiling
    torch_draws.install()
    register_optimizer_step_pre_hook(uncompiled(_before_step))
    register_optimizer_step_post_hook(uncompiled(_after_step))
    wrap(*watching.RUN_BACKWARD, _backward)
    wrap(*watching.NEXT_BATCH, _next_batch)
    wrap(*watching.WORKER_LOOP, _worker_loop)
    wrap(DataLoader, "__init__", _make_loader)
    wrap(DataLoader, "__iter__", _loading)
    wrap(threading.Thread, "start", _start_thread)
    for name in ("tolist", "numpy", "__repr__"):
        wrap(Tensor, name, functools.partial(_read, name))
        # pickle looks a function up by these.
        vars(Tensor)[name].__module__, vars(Tensor)[name].__qualname__ = "torch", f"Tensor.{name}"
    wrap(torch, "save", _save)
    wrap(torch, "load", _load)
    for kind, part in ((nn.Module, "model"), (Optimizer, "optimizer"), (LRScheduler, "scheduler")):
        for name in ("state_dict", "load_state_dict"):
            wrap(kind, name, functools.partial(_noted, name, part))
    for owner, name in watching.SETTERS:
        wrap(owner, name, functools.partial(_setting, name))
    if state.session is not None and any(pin[0] == "benchmark" for pin in state.session.plan.pins):
        guard_cudnn_benchmark(lambda: False)
    if torch.distributed.is_available():
        for module in (torch.distributed, torch.distributed.distributed_c10d):
            wrap(module, "init_process_group", _join_group)
            # Pickles hold names and times.
            for name in _OBJECT_COLLECTIVES:
                wrap(module, name, _unwatched)


def active() -> "Recorder | None":
    if torch.compiler.is_compiling() or state.thread.muted or state.thread.loading:
        return None
    return state.recorder


def _unwatched(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with state.unwatched():
        return original(*args, **kwargs)


def _weights(recorder: "Recorder", optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in enumerate(weights):
        yield recorder.weight_names.get(id(weight), f"parameter {number}"), weight


def _record_gradients(recorder: "Recorder", optimizer: Optimizer) -> None:
    gradients = ((label, weight.grad) for label, weight in _weights(recorder, optimizer) if weight.grad is not None)
    recorder.tensors("gradients", type(optimizer).__name__, gradients, places.here())


def _has_closure(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A closure, as Lightning passes, computes the gradients within the step. Until then they are the last step's."""
    return any(map(callable, (*args[1:2], kwargs.get("closure"))))


def _before_step(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    _end_if_stopped()
    if (recorder := active()) is None or watching.optimizer_depth() > 1:
        return
    if recorder.in_main_thread():
        recorder.phase = "optimizer"
    if not recorder.session.step:
        recorder.tensors("start", type(optimizer).__name__, _weights(recorder, optimizer), places.here())
    if not _has_closure(args, kwargs):
        _record_gradients(recorder, optimizer)


def _after_step(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if (recorder := active()) is None or watching.optimizer_depth() > 1:
        return
    if _has_closure(args, kwargs):
        _record_gradients(recorder, optimizer)
    recorder.phase = "forward"
    recorder.tensors("weights", type(optimizer).__name__, _weights(recorder, optimizer), places.here())
    if not recorder.marked:
        recorder.end_step()


@uncompiled
def mark(values: Sequence[object]) -> None:
    _end_if_stopped()
    if (recorder := active()) is None:
        return
    if values:
        recorder.values("result", "samebits.mark_step", values)
    # Before the first mark, an optimizer has ended this same step.
    counted = not recorder.marked and recorder.session.step > 0
    recorder.marked = True
    if not counted:
        recorder.end_step()


def _end_if_stopped() -> None:
    """For a script that caught the SystemExit."""
    if state.stopped:
        sys.stdout.flush()
        os._exit(0)


def _backward(original: Function, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is None or graphs.in_backward():
        return original(outputs, *args, **kwargs)
    place = places.here()
    recorder.tensors("loss", "backward", (("loss", x) for x in outputs if isinstance(x, Tensor)), place)
    main = recorder.in_main_thread()
    if main:
        recorder.backward_place = place or places.at("<unknown>", 0)
    try:
        result = original(outputs, *args, **kwargs)
    finally:
        if main:
            recorder.backward_place = None
    returned = ((f"gradient {at}", x) for at, x in enumerate(result or ()) if isinstance(x, Tensor))
    recorder.tensors("gradients", "autograd.grad", returned, place)
    return result


def _loading(original: Function, loader: Any) -> Any:
    state.thread.loading += 1
    try:
        return original(loader)
    finally:
        state.thread.loading -= 1


def _next_batch(original: Function, iterator: Any) -> Any:
    batch = _loading(original, iterator)
    if (recorder := active()) is not None:
        recorder.values("batch", "DataLoader", batch)
    return batch


def _worker_loop(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # A worker runs ahead by as much as timing allows, so only the batches that are consumed count.
    state.thread.loading += 1
    return original(*args, **kwargs)


def _make_loader(original: Function, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    place = state.asker()
    if state.session is None or place is None:
        return
    if state.session.plan.vary == "workers":
        loader.num_workers = max(loader.num_workers + 1, 2)
        loader.prefetch_factor = loader.prefetch_factor or 2
    state.note("loader", place, "", str(loader.num_workers))
    if state.pinned("completion", place):
        loader.in_order = True
    elif loader.num_workers > 1 and not loader.in_order:
        state.note("completion", place, "in_order=False")


def _start_thread(start: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    recorder = state.recorder
    if recorder is not None and recorder.with_ops and not state.thread.muted and thread.ident is None:
        run, loading = thread.run, state.thread.loading or watching.is_loaders_thread(thread)

        def watched() -> None:
            del thread.run
            state.thread.loading = int(loading)
            recorder.run_thread(run)

        thread.run = watched  # type: ignore[method-assign]
    start(thread, *args, **kwargs)


def _read(name: str, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Values leave torch without an op."""
    if (recorder := active()) is None or not recorder.with_ops or not recorder.mode.watching():
        return original(tensor, *args, **kwargs)
    with state.unwatched():
        result = original(tensor, *args, **kwargs)
    lane, place = recorder.lane(), places.here()
    outputs: list[Any] = []
    block = lane.memory.block(tensor)
    if block is not None:
        # An extension may have written to it since it was last hashed.
        block.digests = {}
    lane.read(tensor, outputs)
    if name != "numpy":
        outputs = [((*row[:2], "allocated", *row[3:]) if "unwritten" in row[2] else row, d) for row, d in outputs]
    elif block is not None and block.origin == "op":
        block.set("numpy", place)
    lane.emit("result", f"Tensor.{name}", (place, "", "step"), [], outputs)
    return result


def _save(original: Function, /, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is not None:
        state.note("save", state.asker())
        # Less its plain values, which may be times, and its bytes, which may be a generator that nothing draws from.
        saved = [tensor for tensor in tensors_in(obj) if tensor.dtype != torch.uint8 or tensor.dim() != 1]
        recorder.values("result", "torch.save", saved)
    return _unwatched(original, obj, *args, **kwargs)


def _load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    loaded = original(*args, **kwargs)
    if (recorder := active()) is not None and recorder.with_ops:
        memory, place = recorder.lane().memory, places.here()
        for tensor in tensors_in(loaded):
            if (block := memory.block(tensor)) is not None and block.origin == "outside":
                block.set("python", place)
    return loaded


def _noted(kind: str, part: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if active() is not None and places.called_by_user(2):
        state.note(kind, state.asker(), part)
    return original(*args, **kwargs)


def _setting(name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if active() is not None:
        state.note("setting", state.asker(), "threads" if "threads" in name else "tf32", repr(args))
    return original(*args, **kwargs)


def _join_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = _unwatched(original, *args, **kwargs)
    if state.recorder is not None:
        state.recorder.become_rank()
    return result
