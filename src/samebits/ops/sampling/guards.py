"""Keeps PyTorch's CPU kernels of `grid_sample` inside the image.

In 16 bits they round the last pixel's coordinate, and in a wide image then read and write past it.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.registry import guards
from samebits.runtime import level
from samebits.runtime.dispatch import Kernel
from samebits.runtime.inspection import map_tensors

# Up to these sizes every pixel's coordinate is exact.
_WIDEST = {torch.bfloat16: 256, torch.float16: 2048}


@guards("grid_sampler_2d", ("CPU",), planned=True)
@guards("grid_sampler_3d", ("CPU",), planned=True)
@guards("grid_sampler_2d_backward", ("CPU",), planned=True)
@guards("grid_sampler_3d_backward", ("CPU",), planned=True)
def in_float32(original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        dtype, sizes = tensors[0].dtype, tensors[-2].shape[2:]
        wide = dtype in _WIDEST and any(size > _WIDEST[dtype] for size in sizes)
        if not (level.current and wide and all(x.dtype == dtype for x in tensors)):
            return original(keys, *args, **options)
        result = original(keys, *map_tensors(Tensor.float, args), **options)
        return map_tensors(lambda x: x.to(dtype), result)

    return kernel
