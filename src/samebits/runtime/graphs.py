"""The private APIs of autograd: finding and hooking the nodes that a call made, and recording inside an op."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
modes_off = _disable_current_modes
# On the stack while a module runs, and while a backward pass does.
MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def nodes_behind(tensors: Iterable[Tensor | None], numbers: range) -> Iterator[Any]:
    """The nodes with these numbers that lead to the tensors."""
    waiting = [level.grad_fn for tensor in tensors if tensor is not None for level in _levels(tensor)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    """Under `vmap` or `torch.func.grad`, the tensor inside a wrapper has a graph of its own."""
    yield tensor
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        yield from _levels(torch._C._functorch.get_unwrapped(tensor))


def saving_is_hooked() -> bool:
    """Whether hooks take the tensors that autograd saves, as they do while a checkpoint is computed again."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from the program's dispatch and function modes, and from its hooks on saved tensors."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    # Only if need be, since it imports much of the compiler.
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with modes, torch._C.DisableTorchFunction(), hooks if saving_is_hooked() else nullcontext():
        yield


@contextmanager
def recording_gradients() -> Iterator[None]:
    """The dispatcher runs an op's body with autograd's keys masked, which `torch.enable_grad` does not undo."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def keep_until_backward_ends(value: object) -> None:
    """The running backward pass holds `value`, and lets it go when it ends, by an error too."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: value)  # type: ignore[arg-type]


def under_transform(tensor: Tensor) -> bool:
    """Whether `vmap`, `torch.func.grad` or the like is running."""
    return bool(torch._C._are_functorch_transforms_active() or torch._is_functional_tensor(tensor))
