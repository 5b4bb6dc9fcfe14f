"""Sends the gradients of DDP and FSDP2 models through our reductions."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from samebits._patching import Patcher
from samebits.distributed import collectives, overrides
from samebits.distributed.call import REDUCE_SCATTER, Call, Operation
from samebits.distributed.layout import check_release
from samebits.errors import SettingError, UnsupportedError
from samebits.runtime import private
from samebits.runtime.flags import uncompiled
from samebits.runtime.graphs import in_backward

_patch = Patcher("mode", "send DDP's gradients through our reductions")


def register(model: nn.Module) -> None:
    """Average the gradients of a DDP or FSDP2 model exactly, while backward runs. Call it once the model is wrapped.

    The weights then depend neither on the buckets, nor on the topology, nor on which rank got which batch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"register takes a torch.nn.Module, not a {type(model).__name__}.")
    check_release()
    wrappers = [module for module in model.modules() if is_data_parallel(module)]
    if not wrappers:
        raise SettingError(
            f"register found no DDP or FSDP2 module in this {type(model).__name__}. "
            "Pass what DistributedDataParallel returned, or call fully_shard first."
        )
    for module in wrappers:
        if isinstance(module, DistributedDataParallel):
            _register_replicated(module)
        else:
            _register_sharded(module)


def is_data_parallel(module: nn.Module) -> bool:
    # FSDP takes a second to import, and no model is one of its own until it has been.
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return isinstance(module, (DistributedDataParallel, sharded))


class _Hook:
    """DDP takes one hook for good, so under the launcher ours passes buckets on to one that the script gives later."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.model = weakref.ref(model)
        self.scripts_own: tuple[object, Callable[..., Future[Tensor]]] | None = None
        # The public method would put this among what is pickled with the model.
        dist._register_comm_hook(model.reducer, self, _Hook.run)  # type: ignore[attr-defined]

    # A compiled function that calls `backward` would have the compiler start on this.
    @uncompiled
    def run(self, bucket: Any) -> Future[Tensor]:
        if self.scripts_own is not None:
            return self.scripts_own[1](self.scripts_own[0], bucket)
        model: Any = self.model()
        group, gradients = model.process_group, bucket.buffer()
        divisor = group.size()
        if not getattr(model, "_divide_by_initial_world_size", True):
            # Under `join`, a rank that has run out of data sends zeros from outside any backward.
            active = torch.tensor(int(in_backward()), device=gradients.device)
            dist.all_reduce(active, group=group)
            divisor = int(active)
        work = collectives.start_all_reduce(gradients, Operation("sum", divisor), group, async_op=True)
        return work.get_future().then(lambda done: done.wait()[0])  # type: ignore[no-any-return]


_hooks: weakref.WeakKeyDictionary[DistributedDataParallel, _Hook] = weakref.WeakKeyDictionary()


def any_registered() -> bool:
    """Whether a live DDP model has our hook."""
    return bool(_hooks)


def _register_replicated(model: DistributedDataParallel) -> None:
    private.require("Reducing DDP's gradients", private.DDP)
    if model._use_python_reducer or model._delay_all_reduce_params:
        raise UnsupportedError(
            "register can't reach the reductions of DDP's Python reducer or of delay_all_reduce_named_params. "
            "Switch that option off, or use `samebits run`."
        )
    hook = _hooks.get(model)
    taken = SettingError(
        "This DDP model has a communication hook already, and can have only one. "
        "Remove it, or have it call samebits.distributed.all_reduce."
    )
    if hook is None:
        try:
            _hooks[model] = _Hook(model)
        except RuntimeError as error:
            raise taken from error
    elif hook.scripts_own is not None:
        raise taken


class _ReduceScatter:
    """What `set_custom_reduce_scatter` takes. FSDP2 calls it on a stream of its own, beside backward."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @uncompiled
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        call = Call(REDUCE_SCATTER, output_tensor, input_tensor, Operation.of(op, group.size()), awaited=True)
        work = collectives.start([call], group, async_op)
        return work if async_op else None


def _register_sharded(module: Any) -> None:
    private.require("Reducing FSDP2's gradients", private.FSDP)
    state = module._get_fsdp_state()
    # The public setter refuses a module whose parameters lie on several meshes.
    for parameters in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
        if parameters is not None:
            parameters._reduce_scatter_comm = _ReduceScatter()
            # FSDP2 has no hook that replaces its all-reduce among replicas.
            if (replicas := getattr(parameters.mesh_info, "replicate_process_group", None)) is not None:
                overrides.cover(replicas)


@cache
def register_all() -> None:
    """Give the hook to each DDP model that is made, copied or loaded under the mode from now on."""
    private.require("Reducing DDP's gradients", private.DDP)
    _patch.wrap(DistributedDataParallel, "_ddp_init_helper", _make_reducer)
    _patch.wrap(DistributedDataParallel, "register_comm_hook", _take_hook)
    _patch.wrap(DistributedDataParallel, "_register_builtin_comm_hook", _take_builtin_hook)
    _patch.wrap(dist, "Reducer._run_allreduce_hook", _sum_bucket)


def _make_reducer(original: Callable[..., None], model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if not overrides.is_wanted(model.process_group):
        return
    trained = (weight for weight in model._module_parameters if weight.requires_grad)
    if all(overrides.can_serve(model.process_group, weight) for weight in trained):
        _hooks[model] = _Hook(model)
    else:
        reason = "its parameters' type or the group's backend"
        overrides.pass_on("DistributedDataParallel", reason, model.process_group, model.device)


@uncompiled
def _sum_bucket(original: Callable[..., Any], reducer: object, bucket: Any) -> Any:
    """DDP's own hooks for `mixed_precision` and for optimizers in backward call this, which would reduce in C++."""
    model = next((model for model in _hooks if model.reducer is reducer), None)
    if model is None:
        return original(reducer, bucket)
    work = collectives.start_all_reduce(bucket.buffer(), Operation("sum"), model.process_group, async_op=True)
    return work.get_future()


def _take_hook(original: Callable[..., None], model: DistributedDataParallel, state: object, hook: Any) -> None:
    ours = _hooks.get(model)
    if ours is None or ours.scripts_own is not None:
        original(model, state, hook)
        return
    model._check_comm_hook(hook)
    model._comm_hooks.append((hook, state))
    ours.scripts_own = state, hook


def _take_builtin_hook(original: Callable[..., None], model: DistributedDataParallel, comm_hook_type: Any) -> None:
    if model not in _hooks:
        original(model, comm_hook_type)
    elif comm_hook_type.name == "FP16_COMPRESS":
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)
