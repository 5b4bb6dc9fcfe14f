"""Reductions across ranks whose bits depend only on the set of values, with `torch.distributed`'s signatures."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed import background, stages
from samebits.distributed.agreement import MismatchError, agree
from samebits.distributed.background import Worker
from samebits.distributed.call import ALL_REDUCE, REDUCE, REDUCE_SCATTER, Call, Operation
from samebits.distributed.layout import Group, member_group
from samebits.distributed.pipeline import Pipeline
from samebits.distributed.work import Work, unlisted
from samebits.errors import SamebitsError, UnsupportedError
from samebits.runtime import inspection, usage
from samebits.runtime.flags import uncompiled
from samebits.tools.record import current, state
from samebits.values.bits import packed

_torch_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@uncompiled
def all_reduce(
    tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Group | None = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.all_reduce`. Each element of a sum or mean is the exact result, rounded once.

    The bits are the same on every rank, whichever rank held which value and wherever it lay in the tensor.
    """
    if not _is_ours(ALL_REDUCE, group, tensor):
        return dist.all_reduce(tensor, op, group, async_op)  # type: ignore[no-any-return]
    group = member_group(group, ALL_REDUCE)
    work = start_all_reduce(tensor, Operation.of(op, group.size()), group, async_op, awaited=False)
    return work if async_op else None


@uncompiled
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Group | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> dist.Work | None:
    """As `torch.distributed.reduce`, with the bits of `all_reduce`. The other ranks' tensors are left as they were."""
    if not _is_ours(REDUCE, group, tensor):
        return dist.reduce(tensor, dst, op, group, async_op, group_dst)  # type: ignore[no-any-return]
    group = member_group(group, REDUCE)
    if (dst is None) == (group_dst is None):
        raise ValueError(f"reduce got dst={dst} and group_dst={group_dst}. Give exactly one of them.")
    root = group_dst if dst is None else dist.get_group_rank(group, dst)
    work = start([Call(REDUCE, tensor, tensor, Operation.of(op, group.size()), root)], group, async_op)
    return work if async_op else None


@uncompiled
def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: Any = dist.ReduceOp.SUM, group: Group | None = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.reduce_scatter_tensor`: each rank gets its part of what `all_reduce` would give."""
    if not _is_ours(REDUCE_SCATTER, group, input, output):
        return _torch_reduce_scatter(output, input, op, group, async_op)  # type: ignore[no-any-return]
    group = member_group(group, REDUCE_SCATTER)
    work = start([Call(REDUCE_SCATTER, output, input, Operation.of(op, group.size()))], group, async_op)
    return work if async_op else None


def _is_ours(name: str, group: object, *tensors: Tensor) -> bool:
    """Integers add up alike in any order, and a rank outside the group has nothing to do: PyTorch serves those."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes a tensor, not a {type(tensor).__name__}.")
    return holds_floats(tensors[0]) and group != dist.GroupMember.NON_GROUP_MEMBER


def holds_floats(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or inspection.is_wrapper(tensor))


def start_all_reduce(tensor: Tensor, operation: Operation, group: Group, async_op: bool, awaited: bool = True) -> Work:
    if not tensor.is_sparse:
        return start([Call(ALL_REDUCE, tensor, tensor, operation, awaited=awaited)], group, async_op)
    with torch.no_grad():
        tensor.copy_(_sparse_sum(tensor.coalesce(), operation, group))
    work = Work(ALL_REDUCE, [tensor], group)
    work.complete()
    return work


def _sparse_sum(tensor: Tensor, operation: Operation, group: Group) -> Tensor:
    """Reduces the values at the places that any rank has."""
    if operation.kind != "sum":
        raise ValueError(f"all_reduce can't take the {operation.kind} of sparse tensors. Use SUM or AVG.")
    indices, values, places = tensor.indices(), tensor.values(), tensor.shape[: tensor.sparse_dim()]
    agree(f"all_reduce of a sparse {list(tensor.shape)} with {len(places)} sparse dims", group, tensor.device)
    keys = sum(index * math.prod(places[dim + 1 :]) for dim, index in enumerate(indices))
    assert isinstance(keys, Tensor)
    counts = keys.new_zeros(group.size())
    counts[group.rank()] = len(keys)
    dist.all_reduce(counts, group=group)
    lengths = counts.tolist()
    everyones = keys.new_empty(sum(lengths))
    dist.all_to_all_single(everyones, keys.repeat(group.size()), lengths, [len(keys)] * group.size(), group=group)
    union = everyones.unique()
    total = values.new_zeros(len(union), *values.shape[1:]).index_copy_(0, torch.searchsorted(union, keys), values)
    start([Call(ALL_REDUCE, total, total, operation, awaited=True)], group, async_op=False)
    where = torch.stack(torch.unravel_index(union, places))
    return torch.sparse_coo_tensor(where, total, tensor.shape, is_coalesced=True, check_invariants=False)


def start(calls: Sequence[Call], group: Group, async_op: bool) -> Work:
    """Run reductions of tensors on one device, in order."""
    if group in dist.distributed_c10d._world.pg_coalesce_state:
        raise UnsupportedError(f"{calls[0].name} has stages that can't be coalesced. Call it outside the manager.")
    device = calls[0].output.device
    by_pipeline = uses_pipeline(group, device)
    for call in calls:
        _check(call, group)
        usage.count(call.name, "pipeline" if by_pipeline else "stages")
        if current.recorder is not None:
            written = [call.output] if call.root in (None, group.rank()) else []
            source = call.input if isinstance(call.input, Tensor) else torch.cat(list(map(packed, call.input)))
            way = call.operation.name, call.root or 0
            current.recorder.collective(f"samebits.distributed.{call.name}", way, source, written)
    work = Work(calls[0].name, [call.output for call in calls], group)
    if async_op and not calls[0].awaited:
        work.list_for_wait_tensor()
    with state.unwatched():
        if by_pipeline:
            worker = background.worker_of(group)
            job = partial(_by_pipeline, calls, group, worker)
            if async_op:
                worker.submit(job, work)
                return work
            worker.run(job)
        elif async_op and device.type == "cuda":
            used = (each for call in calls for each in (*call.sources, call.output, call.operation.factor))
            tensors = [each for each in used if isinstance(each, Tensor) and each.is_cuda]
            background.on_side_stream(partial(_by_stages, calls, group, True), work, group, tensors)
            return work
        else:
            _by_stages(calls, group, async_op)
        work.complete()
    return work


def uses_pipeline(group: Group, device: torch.device) -> bool:
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps gloo to compare the ranks' counts of calls, which a thread's would upset.
    return device.type == "cpu" and isinstance(group._get_backend(device), getattr(dist, "ProcessGroupGloo", ()))


def _check(call: Call, group: Group) -> None:
    output, sources, ranks = call.output, call.sources, group.size()
    for tensor in (*sources, output):
        if not is_plain(tensor):
            raise UnsupportedError(
                f"{call.name} takes dense tensors that hold their own values, not this {type(tensor).__name__} "
                f"({tensor.layout}, on {tensor.device}). Pass its to_local() or to_dense()."
            )
    if (
        any(size > 1 and not stride for size, stride in zip(output.shape, output.stride(), strict=True))
        and output.numel()
    ):
        raise ValueError(f"{call.name} can't write to an expanded tensor (strides {output.stride()}). Clone it first.")
    if call.name == REDUCE and call.root not in range(ranks):
        raise ValueError(f"reduce can't leave its result on member {call.root} of {ranks}. Give one from 0 up.")
    if call.name == REDUCE_SCATTER:
        for source in sources:
            if (output.dtype, output.device) != (source.dtype, source.device):
                raise ValueError(
                    f"{call.name} got {source.dtype} on {source.device} and an output of {output.dtype} on "
                    f"{output.device}. Make them alike."
                )
        if (given := sum(source.numel() for source in sources)) != ranks * output.numel():
            raise ValueError(
                f"{call.name} got {given} elements for {ranks} outputs of {output.numel()}. "
                f"Pad the input to {ranks * output.numel()}, or resize the output."
            )


def _by_stages(calls: Sequence[Call], group: Group, async_op: bool) -> None:
    # This mode may write to any tensor, whether or not it was made in it.
    with torch.inference_mode(), unlisted():
        for call in calls:
            stages.exchange(call, group, async_op)


def _by_pipeline(calls: Sequence[Call], group: Group, worker: Worker) -> None:
    if worker.failure is not None:
        raise SamebitsError(f"The group can't be used, since an earlier call broke off: {worker.failure}")
    for call in calls:
        try:
            with torch.inference_mode():
                worker.pipeline = worker.pipeline or Pipeline(group)
                worker.pipeline.exchange(call, group)
        except MismatchError:
            raise
        except BaseException as error:
            # Messages of this call may still come, and a later call would take them for its own.
            worker.failure = f"{call} failed on rank {dist.get_rank() if dist.is_initialized() else group.rank()}"
            if not isinstance(error, RuntimeError):
                raise
            raise dist.DistBackendError(
                f"{worker.failure}. Another rank has died, or did not make this call within the group's timeout: "
                f"look at the other ranks' output. Gloo said: {error}"
            ) from error
