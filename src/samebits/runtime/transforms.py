"""What autograd and the tracers are doing around the current call."""

import torch
from torch.autograd import forward_ad


def transformed() -> bool:
    """Under vmap, forward-mode differentiation or an exporter, none of which can take our ops."""
    if torch.compiler.is_dynamo_compiling():
        # Some releases' Dynamo answers `is_exporting` with True under `torch.compile` too.
        return bool(torch.compiler._is_exporting_flag or torch._C._are_functorch_transforms_active())
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
    )
