"""The private torch APIs behind its ops on lists of tensors, and behind its optimizers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

NAMES = {
    "torch": """
        _amp_foreach_non_finite_check_and_unscale_ _foreach_add_ _foreach_sub_ _fused_adam_ _fused_adamw_ _fused_sgd_
    """,
    "torch.nn.utils.clip_grad": "_group_tensors_by_device_and_dtype",
    "torch.optim.optimizer": "_get_foreach_kernels_supported_devices",
    "torch.optim.swa_utils": "_get_foreach_kernels_supported_devices",
}
# A backend with no kernels, whose entry is thus the one that all backends share, whatever has been overridden.
_SHARED = "VE"


@cache
def in_a_loop(schema: str) -> Callable[..., Any]:
    """PyTorch's kernel that calls another op for each tensor, on any device."""
    key = torch._C._dispatch_key_parse(_SHARED)
    return partial(torch.library.get_kernel(f"aten::{schema}", key).call_boxed, torch._C.DispatchKeySet(key))
