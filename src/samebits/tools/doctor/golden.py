"""One call for each mechanism, whose bits are the same on every machine."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from samebits import ops

# They change only with the numerics version.
DIGESTS = {
    "small": "044eeceb16bf6df948ca31f8becb52de",
    "segment": "fb93340f968f3fe78d604cef4d6f0d4f",
    "fixed_point": "eaeff3b3003f6521bfd17550069a5459",
    "last_write": "7531e798333a3c37adcee94f26b70c8d",
    "sparse_mv": "da9f7f90e549a3e99c01fbc736e5bf45",
}


def calls(device: torch.device) -> dict[str, Callable[[], Tensor]]:
    def words(*shape: int) -> Tensor:
        """From a hash, since a generator's output may depend on the CPU and the release."""
        raw = hashlib.shake_128(repr(shape).encode()).digest(4 * math.prod(shape))
        return torch.from_numpy(np.frombuffer(raw, "<i4").astype(np.int64)).view(shape)

    def values(*shape: int) -> Tensor:
        return (words(*shape).double() / 2**29).float().to(device)

    def index(count: int, size: int) -> Tensor:
        return (words(count, 1, 1).view(-1) % size).to(device)

    def matrix() -> Tensor:
        dense = values(40, 3000)
        return torch.where(dense > 0, dense, 0).to_sparse_csr()

    return {
        "small": lambda: ops.index_add(values(50, 16), 0, index(3000, 50), values(3000, 16)),
        "segment": lambda: ops.index_add(values(50, 16), 0, index(20_000, 50), values(20_000, 16)),
        "fixed_point": lambda: ops.scatter_add(values(50), 0, index(40_000, 50), values(40_000)),
        "last_write": lambda: ops.scatter(values(50), 0, index(40_000, 50), values(40_000)),
        "sparse_mv": lambda: ops.mv(matrix(), values(3000)),
    }
