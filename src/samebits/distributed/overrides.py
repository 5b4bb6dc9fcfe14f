"""Serves `torch.distributed`'s own float reductions with ours.

It replaces methods of `ProcessGroup`, which every function ends in however it was imported, and which the compiler
never traces. DTensors and compiled code bypass Python, and are caught at their ops instead.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits._patching import Function, Patcher
from samebits.distributed import background, collectives
from samebits.distributed.call import ALL_REDUCE, REDUCE, REDUCE_SCATTER, Call, Operation
from samebits.distributed.layout import Group, backend_name, check_release, group_named, is_nccl
from samebits.mode import environment, findings
from samebits.ops._core.reference.exact import FORMATS
from samebits.runtime import level
from samebits.runtime.dispatch import override, untraced
from samebits.runtime.inspection import tensors_among

_everywhere = False
_covered: weakref.WeakSet[Group] = weakref.WeakSet()
# Between `_start_coalescing` and its end NCCL holds collectives back, and our sum would run before its terms came.
_coalescing: weakref.WeakSet[Group] = weakref.WeakSet()
_held_by_reducers: weakref.WeakKeyDictionary[object, dist.Work] = weakref.WeakKeyDictionary()
_patch = Patcher("mode", "sum across ranks in a fixed order")


def cover(group: Group) -> None:
    """Serve one group's reductions, with or without the mode."""
    _wrap_methods()
    _covered.add(group)


def cover_all() -> None:
    """Serve every group's reductions while the mode is on."""
    global _everywhere
    _everywhere = True
    _wrap_methods()
    _override_functional()


def is_wanted(group: Group) -> bool:
    """Whether the launcher serves this group now. A lone rank has nothing to add up."""
    return _everywhere and bool(level.current) and group.size() > 1


def can_serve(group: Group, tensor: Tensor) -> bool:
    if not (collectives.is_plain(tensor) and tensor.dtype.to_real() in FORMATS and group not in _coalescing):
        return False
    device = tensor.device
    return _has_backend(group, device) and (backend_name(group, device) == "gloo" or is_nccl(group, device))


def _has_backend(group: Group, device: torch.device) -> bool:
    return any(kind.type == device.type for kind in group._device_types)


def pass_on(name: str, reason: str, group: Group, device: torch.device) -> None:
    """Say that PyTorch will do these sums, and refuse if they may not even repeat."""
    if level.current and group.size() > 2 and _has_backend(group, device) and is_nccl(group, device):
        environment.require_ordered_nccl(f"{name}, which samebits leaves to NCCL because of {reason}")
    findings.warn_once(
        f"samebits left {name} to PyTorch because of {reason}, so its bits can change with the topology. "
        "docs/reference/distributed.md lists the calls that are covered."
    )


def _serves(name: str, group: Group, tensors: Sequence[Tensor], usual_form: bool = True) -> bool:
    if not (is_wanted(group) or group in _covered) or not any(map(collectives.holds_floats, tensors)):
        return False
    if usual_form and all(can_serve(group, tensor) and tensor.device == tensors[0].device for tensor in tensors):
        return True
    if group.size() > 2:
        pass_on(name, "its tensors' type, the group's backend or the form of the call", group, tensors[0].device)
    return False


def _all_reduces(operation: Operation, opts: Any, tensors: list[Tensor]) -> list[Call]:
    return [Call(ALL_REDUCE, tensor, tensor, operation) for tensor in tensors]


def _reduces(operation: Operation, opts: Any, tensors: list[Tensor]) -> list[Call]:
    return [Call(REDUCE, tensor, tensor, operation, opts.rootRank) for tensor in tensors]


def _scatters(operation: Operation, opts: Any, outputs: Any, inputs: Any) -> list[Call]:
    pairs = zip(tensors_among(outputs), tensors_among(inputs), strict=True)
    return [Call(REDUCE_SCATTER, output, source, operation) for output, source in pairs]


def _scatters_list(operation: Operation, opts: Any, outputs: list[Tensor], inputs: Any) -> list[Call]:
    (output,) = tensors_among(outputs)
    return [Call(REDUCE_SCATTER, output, tensors_among(inputs), operation)]


# Releases differ in which of these they have.
_METHODS: dict[str, Function] = {
    "allreduce": _all_reduces,
    "allreduce_coalesced": _all_reduces,
    "reduce": _reduces,
    "reduce_scatter": _scatters_list,
    "_reduce_scatter_base": _scatters,
    "reduce_scatter_single": _scatters,
    "reduce_scatter_tensor_coalesced": _scatters,
    "reduce_scatter_single_coalesced": _scatters,
}


@cache
def _wrap_methods() -> None:
    check_release()
    for name in _METHODS:
        if hasattr(Group, name):
            _patch.wrap(Group, name, partial(_reduction, name))
    _patch.wrap(Group, "barrier", _barrier)
    _patch.wrap(Group, "_start_coalescing", partial(_noting, _coalescing.add))
    _patch.wrap(Group, "_end_coalescing", partial(_noting, _coalescing.discard))
    _patch.wrap(dist, "Reducer._set_forward_pass_work_handle", _hand_to_reducer)


def _reduction(name: str, original: Function, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.distributed`'s functions pass their tensors, and then an object of options."""
    tensors = tensors_among([args, list(kwargs.values())])
    usual = bool(args) and not kwargs and hasattr(args[-1], "reduceOp")
    if name in ("allreduce", "reduce"):
        usual = usual and len(tensors) == 1
    elif name == "reduce_scatter":
        usual = usual and len(tensors) == group.size() + 1 and len({tensor.numel() for tensor in tensors}) == 1
    if not _serves(name, group, tensors, usual):
        return original(group, *args, **kwargs)
    *operands, opts = args
    calls = _METHODS[name](Operation.of(opts.reduceOp, group.size()), opts, *operands)
    return collectives.start(calls, group, opts.asyncOp)


def _barrier(original: Function, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    # Gloo's barrier waits for the collectives before it, and scripts rely on that.
    background.drain(group)
    return original(group, *args, **kwargs)


def _hand_to_reducer(original: Function, reducer: object, work: dist.Work, /, *args: Any) -> None:
    """Under `join`, DDP drops this work and its C++ reducer reads it in backward. That needs our Python half."""
    original(reducer, work, *args)
    _held_by_reducers[reducer] = work


def _noting(note: Callable[[Group], None], original: Function, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    note(group)
    return original(group, *args, **kwargs)


untraced(_reduction)

_FUNCTIONAL = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
)


@cache
def _override_functional() -> None:
    for name in _FUNCTIONAL:
        for key in ("CPU", "CUDA"):
            override(f"_c10d_functional::{name}", key, partial(_serving, name))


def _serving(name: str, original: Function) -> Function:
    return lambda *args, **out: _functional(name, original, *args, **out)


def _functional(name: str, original: Function, keys: Any, inputs: Any, op: str, *rest: Any, **out: Tensor) -> Any:
    """These have ended, or are queued on the current stream, when they return: `wait_tensor` finds nothing to do."""
    tensors, group = tensors_among(inputs), rest[-1]
    if isinstance(group, str):
        group = group_named(group)
    elif not isinstance(group, Group):
        group = Group.unbox(group)
    scatters = name.startswith("reduce_scatter")
    usual = op in ("sum", "avg", "product", "min", "max")
    if not _serves(name, group, tensors, usual):
        return original(keys, inputs, op, *rest, **out)
    operation = Operation.of(getattr(dist.ReduceOp, op.upper()), group.size())
    if scatters:
        outputs = list(out.values()) or [x.new_empty(len(x) // rest[0], *x.shape[1:]) for x in tensors]
        calls = _scatters(operation, None, outputs, tensors)
    else:
        outputs = tensors if name.endswith("_") else [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        calls = _all_reduces(operation, None, outputs)
    collectives.start(calls, group, async_op=False)
    return outputs if "coalesced" in name else outputs[0]
