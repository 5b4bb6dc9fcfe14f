"""Kernels that the dispatcher doesn't show: Triton's, Inductor's, and those that are handed a tensor's address."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from samebits._patching import Function, Patcher, ignore
from samebits.formats.trace.model import COMPILED, LOOSE, UNCOMPARED
from samebits.mode.compat import patches
from samebits.runtime import generators, private, watching
from samebits.tools.record import current, hooks, places, state
from samebits.tools.record.current import active
from samebits.tools.record.event_log import flatten
from samebits.tools.record.memory import Reading, hash_text
from samebits.tools.record.sketching import Role

_patch = Patcher("recorder", "record kernels that the dispatcher doesn't show")
_LAUNCHERS = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
    # As one event, since the number of its trial launches depends on timing.
    ("triton.runtime.autotuner", "Autotuner"),
)


@functools.cache
def install() -> None:
    for module, name in _LAUNCHERS:
        _patch.wrap(module, f"{name}.run", _triton)
    module, name, method = watching.RUN_COMPILED
    # Where a release lacks it, recording compiled code is refused.
    Patcher(_patch.owner, _patch.reason, ignore).wrap(module, f"{name}.{method}", _compiled)
    patches.before_compiling(_refuse_unseen_graphs)
    if hooks.session is not None and hooks.session.plan.thorough:
        _patch.wrap(Tensor, "data_ptr", _data_ptr)


def _refuse_unseen_graphs() -> None:
    module, name, method = watching.RUN_COMPILED
    if current.recorder is not None:
        private.require("Recording compiled code", {module: f"{name}.{method}"})


def _triton(original: Function, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("warmup"):
        return original(kernel, *args, **kwargs)

    def launch(*args: Any, **kwargs: Any) -> None:
        original(kernel, *args, **kwargs)

    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    name = f"triton.{getattr(function, '__name__', 'kernel')}"
    return _event(name, lambda: original(kernel, *args, **kwargs), launch, args, kwargs)


def _compiled(original: Function, graph: Any, inputs: list[Any]) -> Any:
    # The graph empties its list, to free each input early.
    again = lambda *args: original(graph, list(args))  # noqa: E731
    hooks.note("compiled", hooks.users_line(), most=1)
    code = getattr(graph, "cache_key", "")
    return _event(COMPILED, lambda: original(graph, inputs), again, tuple(inputs), {}, code)


def _event(
    name: str, call: Callable[[], Any], again: Function, args: tuple[Any, ...], kwargs: dict[str, Any], code: str = ""
) -> Any:
    """`code` stands for a compiled graph's source. Its hash labels the first input, and is no difference in itself."""
    recorder = active()
    if recorder is None or not recorder.with_ops or not recorder.mode.watching() or generators.capturing():
        return call()
    log = recorder.log()
    context = log.context()
    tensors = flatten([*args, *kwargs.values()], [])
    inputs: list[Reading] = []
    outputs: list[Reading] = []
    with state.unwatched():
        for tensor in tensors:
            log.read(tensor, inputs)
        if recorder.capture is not None and log.ordered:
            recorder.capture.offer(name, context[0], again, args, kwargs)
        result = call()
        # Nothing says which arguments a kernel writes, or whether it writes all of them.
        compiled = name == COMPILED
        for tensor in tensors:
            if (block := log.memory.block(tensor)) is not None:
                block.digests = {}
        for tensor in flatten([result], []) if compiled else tensors:
            block = log.memory.block(tensor)
            if block is not None and compiled and block.origin not in UNCOMPARED:
                block.set("op", context[0])
            log.read(tensor, outputs, Role.RESULT)
    if code and inputs:
        inputs[0] = (*inputs[0][0][:4], f"code {hash_text(code):016x}"), inputs[0][1]
    log.emit("op", name, context, inputs, outputs)
    return result


def _data_ptr(original: Function, tensor: Tensor) -> Any:
    recorder = active()
    if recorder is not None and recorder.with_ops and places.is_users_frame(sys._getframe(2)):
        block = recorder.log().memory.block(tensor)
        if block is not None:
            block.set("unwritten pointer" if block.origin in LOOSE else "pointer", places.here())
    return original(tensor)
