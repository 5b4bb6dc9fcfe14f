"""grid_sample across hardware. The forward pass reads where the backward pass writes, and cuDNN serves neither."""

from typing import Any

from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Served, implements
from samebits.ops.sampling.grid_sample import backward, cudnn_backward
from samebits.ops.sampling.reference import grid_sample as reference
from samebits.ops.sampling.reference.grid_sample import MODES, PADDINGS, Sampling

_PORTABLE: dict[str, Any] = {"name": "grid_sample", "across": "hardware", "devices": ("CUDA", "CPU")}
_CUDNN: dict[str, Any] = _PORTABLE | {"devices": ("CUDA",)}


@implements("grid_sampler_2d", given={"axes": 2}, **_PORTABLE)
@implements("grid_sampler_3d", given={"axes": 3}, **_PORTABLE)
@implements("cudnn_grid_sampler", given={"axes": 2}, **_CUDNN)
def grid_sample(
    x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, align_corners: bool = True, *, axes: int
) -> Served:
    """The defaults are what PyTorch sends to cuDNN."""
    if not (x.dim() == grid.dim() == axes + 2 and (grid.size(0), grid.size(-1)) == (x.size(0), axes)):
        return None
    if not (x.dtype in FLOATS and (grid.dtype, grid.device) == (x.dtype, x.device) and x.numel() and grid.numel()):
        return None
    if not (0 <= mode < (3 if axes == 2 else 2) and 0 <= padding < 3):
        return None
    out = x.new_empty(*x.shape[:2], *grid.shape[1:-1])
    how = Sampling(MODES[mode], PADDINGS[padding], align_corners)
    backend.pick(reference.sample, x)(out.flatten(2), x, grid.flatten(1, -2), how)
    return out, "blend"


implements("grid_sampler_2d_backward", given={"axes": 2}, **_PORTABLE)(backward)
implements("grid_sampler_3d_backward", given={"axes": 3}, **_PORTABLE)(backward)
implements("cudnn_grid_sampler_backward", **_CUDNN)(cudnn_backward)
