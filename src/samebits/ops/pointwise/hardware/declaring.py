"""What the overrides in this folder share."""

from functools import partial
from typing import Any

from torch import Tensor

from samebits.ops._core.registry import implements

everywhere = partial(implements, across="hardware", devices=("CUDA", "CPU"))


def is_float(x: object) -> bool:
    return x.dtype.is_floating_point if isinstance(x, Tensor) else isinstance(x, float)


def is_complex(x: object) -> bool:
    return x.dtype.is_complex if isinstance(x, Tensor) else isinstance(x, complex)


def inexact(*operands: Any, **_: Any) -> bool:
    """For `only_if`, where PyTorch's kernels are exact on integers."""
    return any(map(is_float, operands)) or any(map(is_complex, operands))


def first_inexact(x: Tensor, *_: Any, **__: Any) -> bool:
    """The same, where the other arguments don't count for the dtype."""
    return inexact(x)
