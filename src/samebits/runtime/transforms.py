"""What autograd and the tracers are doing around the current call."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits.errors import UnsupportedError
from samebits.runtime.plans.sizes import needs_python


def transformed() -> bool:
    """Under vmap, forward-mode differentiation or an exporter, none of which can take our ops."""
    if torch.compiler.is_dynamo_compiling():
        # Some releases' Dynamo answers `is_exporting` with True under `torch.compile` too. Those have this flag.
        exporting = getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
        return bool(exporting or torch._C._are_functorch_transforms_active())
    found = bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
    )
    if found:
        needs_python("a transform")
    return found


def refuse_tangents(name: str, *args: object) -> None:
    """A custom op or a kernel would drop them, and the derivative would come out as zero."""
    if forward_ad._current_level >= 0 and any(isinstance(x, Tensor) and _may_be_dual(x) for x in args):
        raise UnsupportedError(
            f"{name} has no forward-mode derivative. Use reverse mode, or PyTorch's own ops under the mode."
        )


def _may_be_dual(x: Tensor) -> bool:
    if not (x.is_floating_point() or x.is_complex()):
        return False
    # Another transform's wrapper hides the tangent.
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).tangent is not None
