"""Inputs for the cases, and the list that they join."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

aten = torch.ops.aten
F32, F64, F16, BF16, C64 = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64


class Draw:
    """Inputs from a hash, so that golden digests don't depend on any library's generator or on the CPU."""

    def __init__(self, name, device="cpu", wide=False):
        self.name, self.device, self.wide, self.calls = name, device, wide, 0

    def _words(self, *shape):
        self.calls += 1
        raw = hashlib.shake_128(f"{self.name}/{self.calls}".encode()).digest(4 * int(np.prod(shape)))
        return torch.from_numpy(np.frombuffer(raw, "<u4").astype(np.int64)).view(shape)

    def values(self, *shape, dtype=F32, near_one=False, special=False):
        if dtype.is_complex:
            part = dtype.to_real()
            return torch.complex(self.values(*shape, dtype=part), self.values(*shape, dtype=part))
        words = self._words(*shape)
        if not dtype.is_floating_point:
            return (words % 5 == 0 if dtype == torch.bool else words % 15 - 7).to(dtype).to(self.device)
        x = (words - 2**31).double() / 2**29 / (1 << self._words(*shape) % 20)
        x = 1 + x / 64 if near_one else x
        if special:
            info = torch.finfo(dtype)
            odd = [torch.nan, torch.inf, -torch.inf, info.tiny / 4, -info.tiny / 2, 0.0, *[-0.0] * 10]
            pick = self._words(*shape) % special
            x = torch.where(pick < len(odd), torch.tensor(odd, dtype=F64)[pick % len(odd)], x)
        x = x.to(dtype if dtype == F64 else F32).to(dtype)
        return x.to(self.device, F64 if self.wide else dtype)

    def index(self, *shape, size, skewed=True, dtype=torch.int64):
        picked = self._words(*shape) % size
        if skewed:  # a third of the terms meet in a few rows, which makes segments of several chunks
            picked = torch.where(self._words(*shape) % 3 == 0, picked % 2 * (size // 2), picked)
        return picked.to(self.device, dtype)

    def sparse(self, rows, columns, count, layout, dtype=F32, block=None):
        flat = self.index(count, size=rows).cpu() * columns + self.index(count, size=columns, skewed=False).cpu()
        flat = flat if layout == "uncoalesced" else flat.unique()
        values = self.values(len(flat), dtype=dtype).cpu()
        matrix = torch.sparse_coo_tensor(torch.stack([flat // columns, flat % columns]), values, (rows, columns))
        if layout in ("csr", "csc", "bsr", "bsc"):
            matrix = matrix.to_dense().to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block)
        return (matrix.coalesce() if layout == "coo" else matrix).to(self.device)


class Case(NamedTuple):
    name: str
    path: str  # "op/mechanism" with the kernels; the references serve "small" as "segment"
    call: Callable
    portable: bool  # the same bits on every device; if not, it has no golden digest and is compared by value
    sample: bool  # among those that `make test` compiles for GPUs other than Hopper

    def __call__(self, device="cpu", wide=False):
        return self.call(Draw(self.name, device, wide))


CASES = []


def case(name, path, portable=True, sample=False, **options):
    def add(fn):
        CASES.append(Case(name, path, lambda draw: fn(draw, **options), portable, sample))
        return fn

    return add
