"""Draws the inputs of samples."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.native import native

F16, BF16, F32, F64, C64 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
_P = ParamSpec("_P")


def _by_pytorch(method: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Inputs are the same at every level."""
    return functools.wraps(method)(lambda *args, **options: native(method, *args, **options))


@dataclass
class Draw:
    """Inputs from a hash of `name`, so that golden digests depend on no library's generator and on no CPU."""

    name: str = ""
    device: Any = "cpu"
    wide: bool = False  # The same values, held in float64.
    scale: float = 1
    calls: int = 0

    def scaled(self, count: int) -> int:
        """For numbers of rows and terms. Widths stay as they are, since they decide which kernel runs."""
        return max(min(count, 8), round(count * self.scale))

    def planes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Scaling takes from the batch and then from the channels. The sides stay, since they decide what overlaps."""
        batch, channels, *sides = shape
        planes = max(round(batch * channels * self.scale), 1)
        return max(planes // channels, 1), min(planes, channels), *sides

    @_by_pytorch
    def values(self, *shape: int, dtype: torch.dtype = F32, near_one: bool = False, special: int = 0) -> Tensor:
        """Of many magnitudes. Of every `special` values, about 16 are NaN, infinite, subnormal or zero."""
        if dtype.is_complex:
            return torch.complex(self.values(*shape, dtype=dtype.to_real()), self.values(*shape, dtype=dtype.to_real()))
        words = self._words(shape)
        if not dtype.is_floating_point:
            return (words % 5 == 0 if dtype == torch.bool else words % 15 - 7).to(dtype).to(self.device)
        x = (words - 2**31).double() / 2**29 / (1 << self._words(shape) % 20)
        x = 1 + x / 64 if near_one else x
        if special:
            tiny, pick = torch.finfo(dtype).tiny, self._words(shape) % special
            odd = torch.tensor([torch.nan, torch.inf, -torch.inf, tiny / 4, -tiny / 2, 0.0, *[-0.0] * 10], dtype=F64)
            x = torch.where(pick < len(odd), odd[pick % len(odd)], x)
        return self._rounded(x, dtype)

    @_by_pytorch
    def between(self, low: float, high: float, *shape: int, dtype: torch.dtype = F32) -> Tensor:
        return self._rounded((self._words(shape) % 2**30).double() / 2**30 * (high - low) + low, dtype)

    def ranked(self, *shape: int, **kind: Any) -> Tensor:
        """For an input of which only the order matters: whole numbers, which every dtype holds."""
        return self.index(*shape, size=200, skewed=False).to(self.values(1, **kind).dtype)

    def index(self, *shape: int, size: int, skewed: bool = True, dtype: torch.dtype = torch.int64) -> Tensor:
        """If `skewed`, a third of the terms meet in two rows, which makes segments of several chunks."""
        picked = self._words(shape) % size
        if skewed:
            picked = torch.where(self._words(shape) % 3 == 0, picked % 2 * (size // 2), picked)
        return picked.to(self.device, dtype)

    @_by_pytorch
    def sparse(
        self, rows: int, columns: int, count: int, layout: str, dtype: torch.dtype = F32, block: Any = None
    ) -> Tensor:
        flat = self.index(count, size=rows).cpu() * columns + self.index(count, size=columns, skewed=False).cpu()
        flat = flat if layout == "uncoalesced" else flat.unique()
        values = self.values(len(flat), dtype=dtype).cpu()
        matrix = torch.sparse_coo_tensor(torch.stack([flat // columns, flat % columns]), values, (rows, columns))
        if layout in ("csr", "csc", "bsr", "bsc"):
            matrix = matrix.to_dense().to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block)
        return (matrix.coalesce() if layout == "coo" else matrix).to(self.device)

    def upstream(self, **kind: Any) -> Callable[[Tensor], Tensor]:
        """Draws a result's gradient, once its shape is known."""
        return lambda result: self.values(*result.shape, **kind)

    def _words(self, shape: Sequence[int]) -> Tensor:
        self.calls += 1
        raw = hashlib.shake_128(f"{self.name}/{self.calls}".encode()).digest(4 * math.prod(shape))
        return torch.from_numpy(np.frombuffer(raw, "<u4").astype(np.int64)).view(tuple(shape))

    def _rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype if dtype == F64 else F32).to(dtype).to(self.device, F64 if self.wide else dtype)


class RandomDraw(Draw):
    """Inputs from torch's generator on the device, which is quick at any size. Values are normal, and none special."""

    def values(self, *shape: int, dtype: torch.dtype = F32, near_one: bool = False, special: int = 0) -> Tensor:
        x = torch.randn(shape, dtype=dtype, device=self.device)
        return x.div_(1e4).add_(1) if near_one else x

    def between(self, low: float, high: float, *shape: int, dtype: torch.dtype = F32) -> Tensor:
        return torch.rand(shape, dtype=dtype, device=self.device) * (high - low) + low

    def ranked(self, *shape: int, **kind: Any) -> Tensor:
        return self.values(*shape, **kind)

    def index(self, *shape: int, size: int, skewed: bool = True, dtype: torch.dtype = torch.int64) -> Tensor:
        """If `skewed`, log-uniform as by Zipf's law: of 100,000 rows, the first takes 6% of all terms."""
        if not skewed:
            return torch.randint(size, shape, dtype=dtype, device=self.device)
        return (torch.pow(size, torch.rand(shape, device=self.device)).to(dtype) - 1).clamp_(0, size - 1)

    def upstream(self, **kind: Any) -> Callable[[Tensor], Tensor]:
        return torch.randn_like
