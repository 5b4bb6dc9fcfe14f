"""The private names of torch that we can't do without, and the check that names those which a release lacks.

Each table lists names by module. Of `a|b`, either will do. A name that has a fallback where it is used is not listed.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import torch

from samebits.errors import UnsupportedError
from samebits.version import TESTED_TORCH, __version__

Names = Mapping[str, str]

REMEDY = f"Upgrade samebits, or use torch {' or '.join(TESTED_TORCH)}."

ALWAYS: Names = {
    "torch": """
        _assert_async _disable_dynamo _is_functional_tensor _scaled_dot_product_cudnn_attention
        _scaled_dot_product_flash_attention _weight_norm Tensor._make_subclass Generator._cdata
        Tensor._base Tensor._indices Tensor._is_view Tensor._values Tensor._version
        autograd._get_sequence_nr autograd._profiler_enabled autograd.Variable._execution_engine
        autograd.forward_ad._current_level autograd.graph._engine_run_backward autograd.graph.Node._sequence_nr
        nn.Module._call_impl cuda._is_in_bad_fork mps._is_in_bad_fork xpu._is_in_bad_fork
        backends.ContextProp.getter backends.ContextProp.setter
        backends.cudnn.CudnnModule.allow_tf32 backends.cudnn.CudnnModule.benchmark
        backends.cudnn.CudnnModule.deterministic
    """,
    "torch._C": """
        _AutoDispatchBelowADInplaceOrView _SetExcludeDispatchKeyGuard _dispatch_tls_is_dispatch_key_excluded
        _DisableTorchDispatch _EnableTorchFunction _get_schema _is_torch_function_mode_enabled
        _are_functorch_transforms_active _current_graph_task_id _is_alias_of _is_tracing
        _dispatch_key_parse _is_fwd_grad_enabled
        _get_dispatch_mode _TorchDispatchModeKey.FAKE
        _len_torch_dispatch_stack DisableTorchFunction DispatchKeySet.raw_repr
        DispatchKey.ADInplaceOrView DispatchKey.AutogradFunctionality
        _dispatch_has_computed_kernel_for_dispatch_key _dispatch_has_kernel _parse_dispatch_key
        _dispatch_has_kernel_for_dispatch_key _get_privateuse1_backend_name _jit_get_schemas_for_operator
        _get_cudnn_allow_tf32 _get_cudnn_enabled _get_deterministic_fill_uninitialized_memory _get_sdp_priority_order
        _get_fp32_precision_getter _set_cublas_allow_tf32 _set_cudnn_allow_tf32 _set_cudnn_benchmark
        _set_cudnn_deterministic _set_cudnn_enabled _set_deterministic_algorithms
        _set_deterministic_fill_uninitialized_memory _set_float32_matmul_precision _set_fp32_precision_setter
        _autograd._top_saved_tensors_default_hooks _functorch.get_unwrapped _functorch.is_functorch_wrapped_tensor
        _dynamo.guards _dynamo.eval_frame._FrameAction _dynamo.eval_frame._FrameExecStrategy
        _dynamo.eval_frame.set_code_exec_strategy
        _nn.max_pool3d_with_indices _nn.pad _nn.upsample_bicubic2d _nn.upsample_bilinear2d _nn.upsample_trilinear3d
    """,
    "torch._library.custom_ops": "CustomOpDef._init_fn CustomOpDef._name CustomOpDef._namespace",
    "torch._prims_common": "alert_not_deterministic suggest_memory_format",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._pytree": "tree_leaves tree_map_only",
}

# Ops that we call or guard, or that vary under PyTorch's flag. For any other that we replace, the flag is the fallback.
OPS = (
    "_convolution",
    *("_ctc_loss", "_local_scalar_dense", "_logcumsumexp", "_scaled_dot_product_efficient_attention"),
    *("_cdist_backward", "_cdist_forward", "_standard_gamma_grad", "_unsafe_view"),
    *(
        f"{prefix}_{name}_attention_backward"
        for prefix in ("", "_scaled_dot_product")
        for name in ("flash", "efficient")
    ),
    *(
        "_cudnn_attention_backward",
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_cudnn_attention_backward",
    ),
)

RECORDING: Names = {
    "torch": """
        _ops.OpOverload._schema autograd._engine_run_backward nn.modules.module._global_forward_hooks_always_called
        nn.modules.module._global_forward_pre_hooks nn.modules.module._global_forward_hooks
        utils.data._utils.worker._worker_loop utils.data.dataloader._BaseDataLoaderIter.__next__
    """,
    "torch._C": """
        TensorBase _current_autograd_node _get_dispatch_stack_at _pop_torch_dispatch_stack
        _push_on_torch_dispatch_stack
    """,
    "torch.utils._python_dispatch": "TorchDispatchMode.ignore_compile_internals",
}

SNAPSHOTS: Names = {
    "torch": "_foreach_norm utils.data.dataloader._BaseDataLoaderIter._dataset",
    "torch._C": "_len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack",
    "torch.utils._device": "DeviceContext",
}

COMPILED_CODE: Names = {"torch._dynamo": "reset_code_caches convert_frame.input_codes.seen trace_rules.add"}

PASSES: Names = {
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._guards": "detect_fake_mode",
    "torch._inductor.config": "joint_custom_post_pass",
    "torch._inductor.custom_graph_pass": "CustomGraphPass get_hash_for_files",
    "torch._inductor.virtualized": "V.aot_compilation",
}

UNFUSED: Names = {
    "torch": "_TorchCompileInductorWrapper _TorchCompileWrapper _subclasses.FakeTensor",
    "torch._dynamo.backends.registry": "lookup_backend",
    "torch._higher_order_ops.wrap": "tag_activation_checkpoint wrap_activation_checkpoint",
    "torch._inductor.config": "triton.cudagraphs",
}

CAPTURED: Names = {
    "torch._inductor.cudagraph_trees": "cudagraphify_impl",
    "torch._inductor.cudagraph_utils": "get_placeholder_info",
}

MAPPED: Names = {
    "torch._C": "_ExcludeDispatchKeyGuard",
    "torch._functorch.autograd_function": "custom_function_call_vmap_helper",
    "torch._functorch.pyfunctorch": "retrieve_current_functorch_interpreter",
}

LOADERS: Names = {
    "torch.utils.data": "DataLoader._iterator",
    "torch.utils.data.dataloader": """
        _BaseDataLoaderIter._next_index _BaseDataLoaderIter._reset _BaseDataLoaderIter._dataset
        _BaseDataLoaderIter._index_sampler _BaseDataLoaderIter._collate_fn _BaseDataLoaderIter._auto_collation
        _BaseDataLoaderIter._num_yielded _BaseDataLoaderIter._next_data
    """,
    "torch.utils.data._utils.fetch": """
        _IterableDatasetFetcher.fetch
        _MapDatasetFetcher.fetch _MapDatasetFetcher.collate_fn _MapDatasetFetcher.dataset
    """,
}

SCRIPTS: Names = {
    "torch._C": "_jit_debug_module_iterators ScriptModule._get_method ScriptModule._method_names",
}

RANKS: Names = {
    "torch": "_foreach_mul_ _foreach_norm ops._c10d_functional.wait_tensor",
    "torch._C._distributed_c10d": """
        _allow_inflight_collective_as_graph_input _set_allow_inflight_collective_as_graph_input _register_work
        Reducer._set_forward_pass_work_handle
    """,
    "torch.distributed": """
        distributed_c10d._resolve_process_group distributed_c10d._world.pg_coalesce_state
        distributed_c10d._get_default_store
        ProcessGroup._device_types ProcessGroup._get_backend ProcessGroup._start_coalescing ProcessGroup._end_coalescing
        ProcessGroup.allreduce ProcessGroup.allreduce_coalesced ProcessGroup.reduce ProcessGroup.reduce_scatter
        ProcessGroup._reduce_scatter_base|ProcessGroup.reduce_scatter_single
        ProcessGroup.reduce_scatter_tensor_coalesced|ProcessGroup.reduce_scatter_single_coalesced
    """,
}

DDP: Names = {
    "torch.distributed": "_register_comm_hook Reducer._run_allreduce_hook",
    "torch.nn.parallel.distributed": """
        DistributedDataParallel._check_comm_hook DistributedDataParallel._comm_hooks
        DistributedDataParallel._ddp_init_helper DistributedDataParallel._delay_all_reduce_params
        DistributedDataParallel._module_parameters DistributedDataParallel._register_builtin_comm_hook
        DistributedDataParallel._use_python_reducer _DDPJoinHook._divide_by_initial_world_size
    """,
}

FSDP: Names = {
    "torch.distributed.fsdp": "FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_common": "DDPMeshInfo.replicate_process_group",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "FSDPParamGroup._reduce_scatter_comm",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "FSDPState._fsdp_param_groups|FSDPState._fsdp_param_group",
}


def missing(names: Names) -> list[str]:
    """Those that this release lacks, in full. It imports their modules."""
    gone = []
    for module, listed in names.items():
        try:
            found = sys.modules.get(module) or import_module(module)
        except ImportError:
            gone.append(module)
            continue
        for choices in (name.split("|") for name in listed.split()):
            if not any(_has(found, choice) for choice in choices):
                gone.append(f"{module}.{choices[0]}")
    return gone


def _has(owner: Any, path: str) -> bool:
    *owners, last = path.split(".")
    for name in owners:
        owner = getattr(owner, name, None)
    if not isinstance(owner, type):
        return hasattr(owner, last)
    return last in dir(owner) or last in _set_when_made(owner)


def _set_when_made(kind: type) -> set[str]:
    makers = (vars(base).get(name) for base in kind.__mro__ for name in ("__init__", "__post_init__"))
    functions = (inspect.unwrap(maker) for maker in makers if inspect.isfunction(maker))
    return {name for each in functions for name in _set_by(each)}


@cache
def _set_by(function: Callable[..., Any]) -> frozenset[str]:
    """Reading the code takes milliseconds, and every entry to the mode asks."""
    return frozenset(step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR")


def refusal(purpose: str, gone: list[str]) -> UnsupportedError:
    return UnsupportedError(f"{purpose} needs {', '.join(gone)}, which torch {torch.__version__} lacks. {REMEDY}")


def require(purpose: str, names: Names) -> None:
    if gone := missing(names):
        raise refusal(purpose, gone)


def check_release() -> None:
    gone = missing(ALWAYS) + [f"torch.ops.aten.{op}" for op in OPS if not hasattr(torch.ops.aten, op)]
    if gone:
        raise refusal(f"samebits {__version__}", gone)
