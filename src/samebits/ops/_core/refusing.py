"""Refuses a call whose result may depend on the batch or the hardware, unless it is outside the level's promise."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType

import torch

from samebits.errors import UnsupportedError
from samebits.runtime import flags, level, recomputation
from samebits.runtime.level import Level
from samebits.runtime.plans.sizes import needs_python

_OTHER_OP = (
    "Use another op, or compute it outside the level, in `with samebits.reproducible(across='runs'):`. That block "
    "starts the same random numbers each time, unless you give it a seed that changes."
)
# A block around the forward call would not help.
_IN_BACKWARD = "Autograd's {} called it. Use another op in the forward pass, or detach its input."
_WARN_ONLY = "To let it run and have it listed in the report, pass warn_only=True, or --warn-only to samebits run."
_BY_ROW = "a row the same bits in every batch"
_PRINTING = ("torch._tensor_str",)
# Code that works on weights or prints, and so has no rows.
_WITHOUT_ROWS = (*_PRINTING, "torch.nn.init", "torch.optim.", "torch.nn.utils.clip_grad")

# Each is called with the name of an op that ran because of warn_only.
listeners: list[Callable[[str], None]] = []


def refuse(op: str, detail: str = "", *, remedy: str = _OTHER_OP) -> None:
    """Raise for a call that PyTorch would have to serve, or under `warn_only` list the op and let it run.

    `detail` follows the op's name, as in "in complex64". Printing is outside the promise, and runs. Across batches so
    do backward passes, initialisers, optimizers, and a checkpoint's recomputation, whose first run has been here.
    """
    if level.current < Level.BATCHES or (level.current is Level.BATCHES and recomputation.in_engine()):
        return
    needs_python("a refusal")
    hardware = level.current is Level.HARDWARE
    if _is_called_by(_PRINTING if hardware else _WITHOUT_ROWS, sys._getframe(1)):
        return
    named = f"{op} {detail}".strip()
    if not flags.warn_only():
        if remedy is _OTHER_OP and (node := recomputation.current_node()) is not None:
            remedy = _IN_BACKWARD.format(node.name())
        raise UnsupportedError(
            f"{named} is not known to give {'the same bits on all hardware' if hardware else _BY_ROW}, so "
            f"across={level.current.name.lower()!r} stopped it. {remedy} {_WARN_ONLY}"
        )
    for listener in listeners:
        listener(named)


def is_let_through() -> bool:
    """Whether `refuse` would return, across hardware."""
    return flags.warn_only() or _is_called_by(_PRINTING, sys._getframe(1))


def in_backward() -> bool:
    """Whether this call only computes a gradient, which must repeat but may depend on the batch.

    False in a checkpoint's recomputation, which must give the first run's bits, and under `create_graph`. Also false
    across hardware, where a gradient's bits are promised too.
    """
    if level.current is Level.HARDWARE:
        return False
    return recomputation.in_engine() and not torch.is_grad_enabled() and not recomputation.may_be_running()


def in_forward(*_: object, **__: object) -> bool:
    """For `only_if`, where PyTorch's kernel repeats, which is enough for a gradient."""
    return not in_backward()


def rounds_in_forward(first: torch.Tensor, *_: object, **__: object) -> bool:
    """The same, for an op that is exact on integers."""
    return (first.is_floating_point() or first.is_complex()) and not in_backward()


def in_model() -> bool:
    """Whether a module's forward has made this call."""
    return any(_is_a_models(frame) for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _is_a_models(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("_call_impl", "forward")


def _is_called_by(modules: tuple[str, ...], frame: FrameType | None) -> bool:
    """The innermost caller decides, since an optimizer's step may run the model through a closure."""
    while frame is not None:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if _is_a_models(frame) or "closure" in function:
            return False
        if module.startswith(modules):
            return True
        frame = frame.f_back
    return False
