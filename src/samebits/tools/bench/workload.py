"""Builds a workload: an op's timed sample, a step of a whole model, or an ordinary program."""

import copy
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits.errors import SamebitsError
from samebits.ops._core.calls import Call, bytes_of
from samebits.ops._core.draws import Draw
from samebits.ops._core.samples import samples, timed
from samebits.tools.bench import batches, hardware, models
from samebits.tools.bench.ordinary.program import Program
from samebits.tools.bench.ordinary.programs import PROGRAMS
from samebits.tools.bench.results import REPDL

_Work = TypeVar("_Work", bound=Call | Program)


def build(name: str, draw: Draw) -> Call | Program:
    torch.manual_seed(0)
    if name in PROGRAMS:
        return PROGRAMS[name](draw)
    if name in batches.PROGRAMS:
        return batches.PROGRAMS[name](draw)
    if name in hardware.WORKLOADS:
        return hardware.WORKLOADS[name](draw)
    if name in models.WORKLOADS:
        return models.WORKLOADS[name](draw)
    call = {sample.name: sample for sample in samples(timed)}[name](draw)
    with torch.no_grad():
        if call.backward and callable(call.upstream):
            call.upstream = call.upstream(call.fn(*call.args))
        if call.least_bytes is None:
            # Each tensor is read or written once, and in a backward pass its gradient too.
            moved = [call.leaves(), call.upstream] * 2 if call.backward else [call.args, call()]
            call.least_bytes = bytes_of(*(x for x in tree_leaves(moved) if isinstance(x, Tensor)))
    return call


def for_one_variant(call: _Work, variant: str = "") -> _Work:
    """It shares no compiled code with another variant's."""
    own = copy.copy(call)
    if variant == REPDL and isinstance(call, hardware.Step) and call.with_repdl is not None:
        own.fn = call.with_repdl().fn
    if call.compiled:
        own.fn = _compile_afresh(call.fn, dynamic=isinstance(call, Program))
    return own


def _compile_afresh(function: Callable[..., object], dynamic: bool) -> Callable[..., object]:
    def entry(*args: Any) -> object:
        if not torch.compiler.is_compiling():
            raise SamebitsError("torch.compile ran this workload eagerly; unset TORCH_COMPILE_DISABLE and its like")
        return function(*args)

    # Dynamo keeps compiled code on the code object, and its guards can't tell our variants apart.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    # A program is compiled as its users would, with any graph breaks that its library has.
    return torch.compile(fresh, fullgraph=not dynamic, dynamic=dynamic)
