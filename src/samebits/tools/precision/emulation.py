"""TF32 without a GPU that has it: its rounding, and which calls NVIDIA's libraries would use it for."""

import torch
from torch import Tensor

from samebits.ops._core.refusing import in_backward
from samebits.runtime import level
from samebits.runtime.level import Level

# float32 has 23 bits of mantissa, and TF32 has 10.
_DROPPED = 13
# As seen on Hopper. In doubt, TF32 is predicted.
_SMALL_IN_A_BATCH = 16
_FEWEST_TERMS = 32


def _on_bits(x: Tensor, add: int, put: int = 0) -> Tensor:
    if x.is_complex():
        x = x.resolve_conj()
        return torch.complex(_on_bits(x.real, add, put), _on_bits(x.imag, add, put))
    single = x.float().resolve_neg()
    changed = ((single.view(torch.int32) + add) & -(1 << _DROPPED) | put).view(torch.float32)
    return torch.where(single.isfinite() & (single != 0), changed, single).to(x.dtype)


def rounded(x: Tensor) -> Tensor:
    """To the nearest TF32 value, ties away from zero, as tensor cores are fed."""
    return _on_bits(x, 1 << (_DROPPED - 1))


def nudged(x: Tensor) -> Tensor:
    """`rounded(x)` plus a little that TF32 drops, whether it rounds or truncates."""
    return _on_bits(x, 1 << (_DROPPED - 1), 1 << (_DROPPED - 3))


def _ours_serve() -> bool:
    """Across batches, a forward pass runs on our kernels, which choose by the model's widths alone."""
    return level.current >= Level.BATCHES and not in_backward()


def matmul_would_use(a: Tensor, b: Tensor) -> bool:
    """Vectors, outer products and batches of small matrices have kernels of their own, with no tensor cores."""
    if _ours_serve():
        return a.dim() == 2
    sizes = (*a.shape[-2:], b.size(-1) if b.dim() > 1 else 1)
    return min(sizes) > 1 and (a.dim() == 2 or a.size(0) == 1 or max(sizes) > _SMALL_IN_A_BATCH)


def conv_would_use(weight: Tensor, groups: int) -> bool:
    """Depthwise convolutions and those with very few channels have kernels of their own."""
    if _ours_serve():
        return weight.size(0) // groups * weight.size(1) >= 8
    depthwise = groups > 1 and weight.size(1) == 1
    return not depthwise and weight.size(0) > 1 and weight[0].numel() * groups >= _FEWEST_TERMS


def attention_would_use(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The fused float32 kernel keeps full precision. Other calls fall back to matmuls."""
    if _ours_serve():
        return False
    fused = query.dim() == 4 and not query.size(-1) % 4 and not value.size(-1) % 4 and query.shape[:2] == key.shape[:2]
    return not (fused and torch.backends.cuda.mem_efficient_sdp_enabled())
