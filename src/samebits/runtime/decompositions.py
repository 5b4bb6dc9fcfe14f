"""The private decompositions that `torch.nn.functional` calls under PyTorch's flag, and the ops that they stand for."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

MODULE = "torch._decomp.decompositions"


class NativeOps:
    """That module, but with PyTorch's own op for a CUDA tensor wherever we serve its backward.

    The compiler traces these methods.
    """

    def _upsample_linear_vec(self, input: Tensor, *args: Any) -> Any:
        if not input.is_cuda:
            return import_module(MODULE)._upsample_linear_vec(input, *args)
        native: Any = torch._C._nn
        return (native.upsample_bilinear2d if input.dim() == 4 else native.upsample_trilinear3d)(input, *args)

    def upsample_bicubic2d_vec(self, input: Tensor, *args: Any) -> Any:
        if not input.is_cuda:
            return import_module(MODULE).upsample_bicubic2d_vec(input, *args)
        native: Any = torch._C._nn
        return native.upsample_bicubic2d(input, *args)

    def _replication_pad(self, input: Tensor, padding: Sequence[int]) -> Any:
        if not input.is_cuda:
            return import_module(MODULE)._replication_pad(input, padding)
        return torch._C._nn.pad(input, padding, "replicate")

    def max_pool3d_with_indices(self, *args: Any) -> Any:
        return torch._C._nn.max_pool3d_with_indices(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(MODULE), name)
