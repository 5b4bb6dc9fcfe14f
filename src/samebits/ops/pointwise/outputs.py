"""Delivers an elementwise result in place or to `out=`, by the rules of PyTorch's TensorIterator."""

import torch
from torch import Tensor

from samebits.ops._core.registry import Served
from samebits.ops._core.results import resized, writable


def delivered(result: Tensor, mechanism: str, out: Tensor | None, *read: object, casts: bool = True) -> Served:
    """None where PyTorch refuses the output. `casts` says whether it may have another dtype than the result."""
    if out is None:
        return result, mechanism
    suits = torch.can_cast(result.dtype, out.dtype) if casts else result.dtype == out.dtype
    if not (suits and out.is_cpu and writable(out, *(x for x in read if not _same_elements(x, out)))):
        return None
    if out.shape != result.shape:
        if any(x is out for x in read):
            return None
        resized(out, result.shape).as_strided_(result.shape, result.stride())
    return out.copy_(result), mechanism


def _same_elements(x: object, out: Tensor) -> bool:
    return x is out or (
        isinstance(x, Tensor) and (x.data_ptr(), x.nbytes, x.stride()) == (out.data_ptr(), out.nbytes, out.stride())
    )
