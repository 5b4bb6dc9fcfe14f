"""The private torch APIs that recording relies on."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime import private
from samebits.runtime.dispatch import DispatchMode

private.require("Recording", private.RECORDING)

# As they are before any hook of ours.
address_of: Callable[[Tensor], int] = torch._C.TensorBase.data_ptr
as_list: Callable[[Tensor], Any] = torch._C.TensorBase.tolist

_current_node: Callable[[], Any] = torch._C._current_autograd_node  # type: ignore[attr-defined]
# Whether a tensor stands for others inside `vmap`, `grad` or another of torch.func's transforms.
is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor

# Every optimizer's `step` runs inside this function. By name, since the compiler replaces its code.
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__.co_qualname

_HOOKS_KEY = -1

# (owner, name) of functions to wrap.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
NEXT_BATCH = (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
WORKER_LOOP = (torch.utils.data._utils.worker, "_worker_loop")
SETTERS = (
    (torch, "set_num_threads"),
    (torch._C, "_set_float32_matmul_precision"),
    (torch._C, "_set_cublas_allow_tf32"),
    (torch._C, "_set_fp32_precision_setter"),
)
# (module, class, method) that runs a graph which Inductor compiled.
RUN_COMPILED = ("torch._inductor.output_code", "CompiledFxGraph", "__call__")


def running_node_number() -> int | None:
    """The number of the autograd node that this thread is running."""
    node = _current_node()
    return None if node is None else node._sequence_nr()


def set_module_hooks(hooks: tuple[Callable[..., None], Callable[..., None]] | None) -> None:
    """Global hooks before and after every module's call. Each handle of PyTorch's has a new key, and so recompiles."""
    every = torch.nn.modules.module
    tables = every._global_forward_pre_hooks, every._global_forward_hooks, every._global_forward_hooks_always_called
    for table, value in zip(tables, (*hooks, True) if hooks else (None,) * 3, strict=True):
        table.update({_HOOKS_KEY: value}) if hooks else table.pop(_HOOKS_KEY, None)  # type: ignore[attr-defined]


def always_compiling() -> AbstractContextManager[object]:
    """After a few versions of a function, the compiler would go on to run it eagerly."""
    compiler = sys.modules.get("torch._dynamo")
    return (
        compiler.config.patch(recompile_limit=compiler.config.accumulated_recompile_limit)
        if compiler
        else nullcontext()
    )


def hooked_kwargs(caller: FrameType) -> dict[str, Any]:
    """A module's keyword arguments, from the frame that called a global pre-hook. The hook isn't given them."""
    return dict(caller.f_locals["kwargs"])


def is_loaders_thread(thread: Any) -> bool:
    return getattr(thread._target, "__name__", "") == "_pin_memory_loop"


def has_workers_running(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def settle_numpy_tables() -> None:
    """The compiler lists NumPy's functions twice, each on first use. Both lists must date from before our hooks."""
    # They are missing while the compiler's own import brings NumPy's generators in, and then come after our hooks.
    for module, name in (("trace_rules", "_numpy_function_ids"), ("variables.misc", "get_np_to_tnp_map")):
        getattr(sys.modules.get(f"torch._dynamo.{module}"), name, bool)()


class Watcher(DispatchMode):
    """A mode that leaves compiled code compiled, and doesn't import the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def watching(self) -> bool:
        """False inside an op, where the mode is off the stack."""
        return any(torch._C._get_dispatch_stack_at(at) is self for at in range(torch._C._len_torch_dispatch_stack()))

    def on_top(self) -> bool:
        depth = torch._C._len_torch_dispatch_stack()
        return depth > 0 and torch._C._get_dispatch_stack_at(depth - 1) is self

    def call_under(self, function: Callable[[], Any]) -> Any:
        """Unlike `with`, this leaves alone the process-wide flags that threads would restore out of order."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function()
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class Argument(NamedTuple):
    name: str
    written: bool
    is_out: bool


def is_plain_op(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def arguments_of(op: Any) -> list[Argument] | None:
    """None for a higher-order op."""
    if not is_plain_op(op):
        return None
    return [
        Argument(item.name, item.alias_info is not None and item.alias_info.is_write, item.is_out)
        for item in op._schema.arguments
    ]


def optimizer_depth() -> int:
    """How many optimizers' `step` calls this thread is inside."""
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        depth += frame.f_code.co_qualname == _STEP_WRAPPER
        frame = frame.f_back
    return depth
