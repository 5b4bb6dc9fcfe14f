"""The outline of a training loop: losses, optimizer steps, settings and process groups."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samebits._patching import Function, Patcher
from samebits.runtime import graphs, watching
from samebits.runtime.flags import uncompiled
from samebits.tools.record import constants, current, hooks, places, state
from samebits.tools.record.current import active
from samebits.tools.record.recording import Recorder
from samebits.tools.record.watch import checkpoints, loaders, pools, reads, torch_draws

_patch = Patcher("recorder", "record losses, and note settings and process groups")
_OBJECT_COLLECTIVES = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)


@cache
def install(on_joining: Callable[[], None]) -> None:
    state.is_compiling = torch.compiler.is_compiling
    for watch in (torch_draws, loaders, checkpoints, reads, pools):
        watch.install()
    register_optimizer_step_pre_hook(uncompiled(_before_step))
    register_optimizer_step_post_hook(uncompiled(_after_step))
    _patch.wrap(*watching.RUN_BACKWARD, _backward)
    for owner, name in watching.SETTERS:
        _patch.wrap(owner, name, functools.partial(_setting, name))
    if torch.distributed.is_available():
        _patch.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _make_ddp)
        for module in (torch.distributed, torch.distributed.distributed_c10d):
            _patch.wrap(module, "init_process_group", functools.partial(_join_group, on_joining))
            # Pickles hold names and times.
            for name in _OBJECT_COLLECTIVES:
                _patch.wrap(module, name, _unwatched)


def _unwatched(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with state.unwatched():
        return original(*args, **kwargs)


def _weights(recorder: Recorder, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in enumerate(weights):
        yield recorder.names.weights.get(id(weight), f"parameter {number}"), weight


def _record_gradients(recorder: Recorder, optimizer: Optimizer) -> None:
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
        recorder.session.phase = "optimizer"
        if recorder.with_ops:
            # The update's ops are told by their line, which a closure may share unless a library calls it.
            apart = not _has_closure(args, kwargs) or ((place := places.here()) is not None and place.via is not None)
            recorder.optimizers.append(constants.of_optimizer(optimizer) if apart else 0)
    if not recorder.session.step:
        recorder.tensors("start", type(optimizer).__name__, _weights(recorder, optimizer), places.here())
    if not _has_closure(args, kwargs):
        _record_gradients(recorder, optimizer)


def _after_step(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if (recorder := active()) is None or watching.optimizer_depth() > 1:
        return
    if _has_closure(args, kwargs):
        _record_gradients(recorder, optimizer)
    recorder.session.phase = "forward"
    recorder.tensors("weights", type(optimizer).__name__, _weights(recorder, optimizer), places.here())
    if not recorder.marked:
        recorder.end_step()


@uncompiled
def mark(values: Sequence[object]) -> None:
    _end_if_stopped()
    if (recorder := active()) is None:
        return
    if values:
        recorder.given("samebits.mark_step", values)
    if current.observer is not None:
        current.observer.mark()
    # Before the first mark, an optimizer has ended this same step.
    counted = not recorder.marked and recorder.session.step > 0
    recorder.marked = True
    if not counted:
        recorder.end_step()


def _end_if_stopped() -> None:
    """For a script that caught the SystemExit."""
    if current.stopped:
        sys.stdout.flush()
        os._exit(0)


def _backward(original: Function, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is None or graphs.in_backward():
        return original(outputs, *args, **kwargs)
    place = places.here()
    recorder.tensors("loss", "backward", (("loss", x) for x in outputs if isinstance(x, Tensor)), place)
    main = recorder.in_main_thread()
    if main:
        recorder.session.backward_place = place or places.at("<unknown>", 0)
    try:
        result = original(outputs, *args, **kwargs)
    finally:
        if main:
            recorder.session.backward_place = None
    returned = ((f"gradient {at}", x) for at, x in enumerate(result or ()) if isinstance(x, Tensor))
    recorder.tensors("gradients", "autograd.grad", returned, place)
    return result


def _setting(name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if active() is not None:
        hooks.note("setting", hooks.users_line(), "threads" if "threads" in name else "tf32", repr(args))
    return original(*args, **kwargs)


def _join_group(on_joining: Callable[[], None], original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = _unwatched(original, *args, **kwargs)
    if current.recorder is not None:
        current.recorder.become_rank()
        on_joining()
        hooks.note("world", hooks.users_line(), "", str(torch.distributed.get_world_size()))
    return result


def _make_ddp(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    hooks.note("buckets", hooks.users_line(), "", f"{model.bucket_bytes_cap / 2**20:.3g}")
