"""The private decompositions that `torch.nn.functional` calls under PyTorch's flag, and the ops that they stand for."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

MODULE = "torch._decomp.decompositions"


def _resize(input: Tensor, *args: Any) -> Any:
    native: Any = torch._C._nn
    return (native.upsample_bilinear2d if input.dim() == 4 else native.upsample_trilinear3d)(input, *args)


def _replicate(input: Tensor, padding: Sequence[int]) -> Tensor:
    return torch._C._nn.pad(input, padding, "replicate")


_NATIVE: dict[str, Callable[..., Any]] = {
    "_upsample_linear_vec": _resize,
    "_replication_pad": _replicate,
    "max_pool3d_with_indices": torch._C._nn.max_pool3d_with_indices,
}


class NativeOps:
    """That module, but with PyTorch's own op for a CUDA tensor wherever we serve its backward."""

    def __getattr__(self, name: str) -> Any:
        decomposed = getattr(import_module(MODULE), name)
        if name not in _NATIVE:
            return decomposed
        return lambda input, *args: (_NATIVE[name] if input.is_cuda else decomposed)(input, *args)
