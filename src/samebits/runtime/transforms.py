"""What autograd and the tracers are doing around the current call."""

import torch
from torch.autograd import forward_ad


def transformed() -> bool:
    """Under vmap, forward-mode differentiation or an exporter, none of which can take our ops."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """In either run of a non-reentrant checkpoint. The second must save the same tensors as the first."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
