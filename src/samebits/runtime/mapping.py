"""Calls a batching rule of ours from the dispatcher, as `torch.library.register_vmap` does."""

from collections.abc import Callable
from typing import Any

import torch

KEY = "FuncTorchBatched"
# Comes before it, for ops that may draw random numbers.
RANDOM_KEY = "FuncTorchVmapMode"
# Comes before those of every transform.
FIRST_KEY = "FuncTorchDynamicLayerFrontMode"


def past_random_key() -> Any:
    """A context in which a rule at that key can call its own op."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(RANDOM_KEY)))


def apply_rule(rule: Callable[..., Any], op: Any, *args: Any, **options: Any) -> Any:
    """`rule(info, mapped dimensions, *args)` gets the tensors unwrapped, and returns the result and its dimension."""
    from torch._functorch.autograd_function import custom_function_call_vmap_helper
    from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

    interpreter: Any = retrieve_current_functorch_interpreter()
    return custom_function_call_vmap_helper(interpreter, rule, op, *args, **options)
