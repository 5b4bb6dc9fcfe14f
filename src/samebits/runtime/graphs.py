"""The private torch APIs for finding and hooking the autograd nodes that a call made."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
# On the stack while a module runs, and while a backward pass does.
MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__


def nodes_behind(tensors: Iterable[Tensor | None], numbers: range) -> Iterator[Any]:
    """The nodes with these numbers that lead to the tensors."""
    waiting = [tensor.grad_fn for tensor in tensors if tensor is not None]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def keep_until_backward_ends(value: object) -> None:
    """The running backward pass holds `value`, and lets it go when it ends, by an error too."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: value)  # type: ignore[arg-type]


def is_transformed(tensor: Tensor) -> bool:
    """Whether `vmap`, `torch.func.grad` or the like is running."""
    return bool(torch._C._are_functorch_transforms_active() or torch._is_functional_tensor(tensor))
