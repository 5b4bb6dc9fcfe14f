"""The private torch APIs that taking and replaying snapshots rely on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from samebits.runtime import graphs, private

private.require("Taking snapshots", private.SNAPSHOTS)

functions_unwatched: Callable[[], Any] = torch._C.DisableTorchFunction
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def place_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Put a function mode beneath the program's own, or take it out. Their blocks may then end in any order."""
    count = torch._C._len_torch_function_stack()
    stack = [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]
    stack = [each for each in stack if each is not mode]
    if on:
        # The mode of `set_default_device` insists on the lowest place. That of `with device:` is popped from the top.
        lowest = stack[0] if stack else None
        stack.insert(isinstance(lowest, DeviceContext) and hasattr(lowest, "old_device"), mode)
    for each in stack:
        torch._C._push_on_torch_function_stack(each)


def pass_over(function: Callable[..., Any]) -> None:
    """Keep the compiler from starting on a function, but not on what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def version_of(tensor: Tensor) -> int | None:
    """It counts the changes in place. None for a tensor that was made in inference mode."""
    return None if tensor.is_inference() else tensor._version


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own weights and buffers. The public iterators take ten times as long."""
    return module._parameters, module._buffers


def uncompiled_module(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod") if "dynamo_ctx" in vars(module) else None
    return module if inner is None else inner


def loader_of(iterator: Any) -> str:
    """Its data set's class and its length, which tell a training's loader from a validation's."""
    try:
        length = len(iterator)
    except (TypeError, NotImplementedError):
        length = None
    return f"{type(iterator._dataset).__name__} {length}"


def norms(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def running_node_name() -> str | None:
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else str(node.name())


def node_numbers(tensors: list[Tensor]) -> set[int]:
    """Of the autograd nodes that lead to the tensors."""
    return {node._sequence_nr() for node in graphs.nodes_behind(tensors, range(2**63))}


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
