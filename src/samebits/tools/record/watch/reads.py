"""Values that leave torch for the script. They are recorded at either level, so an evaluation is never missed."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from samebits._patching import Function, Patcher
from samebits.formats.trace.model import CLOCK
from samebits.runtime import watching
from samebits.tools.record import current, hooks, places, state, times
from samebits.tools.record.memory import Reading, always_compared, hash_text, marked
from samebits.tools.record.recording import Recorder

_patch = Patcher("recorder", "record the values that leave torch")


def install() -> None:
    for names, read in ((("tolist", "numpy", "__repr__"), _whole), (("item", "__float__", "__int__"), _number)):
        for name in names:
            _patch.wrap(Tensor, name, partial(read, name))


def _watcher(tensor: Tensor) -> Recorder | None:
    recorder = current.active()
    if recorder is None or (recorder.session.phase == "optimizer" and recorder.in_main_thread()):
        return None
    # Inside an op the mode is off the stack. With no mode, the compiler's tensors are told by their type.
    seen = recorder.mode.watching() if recorder.with_ops else type(tensor) in (Tensor, nn.Parameter)
    return recorder if seen and not watching.is_transformed(tensor) else None


def _number(_: str, original: Function, tensor: Tensor) -> Any:
    value = original(tensor)
    if hooks.session is not None and (recorder := _watcher(tensor)) is not None:
        if recorder.with_ops:
            block = recorder.log().memory.block(tensor)
            timed = block is not None and block.origin == CLOCK
        else:
            timed = recorder.session.reads_clock and times.is_time(recorder.session, value, tensor.element_size() == 4)
        reading = ("number", "", CLOCK if timed else "op", None, ""), hash_text(repr(value))
        recorder.result("Tensor.item", [reading])
    return value


def _whole(name: str, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := _watcher(tensor)) is None:
        return original(tensor, *args, **kwargs)
    log, session = recorder.log(), recorder.session
    outputs: list[Reading] = []
    block = log.memory.block(tensor)
    if block is not None:
        # An extension may have written to it since it was last hashed.
        block.digests = {}
    with state.unwatched():
        result = original(tensor, *args, **kwargs)
        log.read(tensor, outputs)
        if block is not None and not recorder.with_ops:
            (row, digest), others = outputs[0], times.others_in_tensor(session, tensor) if session.reads_clock else None
            # What was known of it is out of date.
            outputs = marked(((*row[:2], "op", None, row[4]), digest), others)
    if name != "numpy":
        outputs = [always_compared(reading, times=False) for reading in outputs]
    elif block is not None and block.origin != CLOCK:
        # NumPy may write all of it.
        block.set("numpy", places.here())
    recorder.result(f"Tensor.{name}", outputs)
    return result
