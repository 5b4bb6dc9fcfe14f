"""`reference.layers`, each function in one launch."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.norms.reference import layers as reference

_normalise = CpuKernel(__file__, "normalise", ("TERM",))
_standardise = CpuKernel(__file__, "standardise", ("CHANNELS_LAST",))
_ELEMENTS = 1 << 14


@cpu_kernel_for(reference.normalise)
def normalise(
    out: Tensor, means: Tensor | None, scales: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    rows, width = x.shape
    height, term = blocks(_ELEMENTS, width), "square" if means is None else "deviation"
    _normalise(blocks(rows, height), out, means, scales, x, weight, bias, rows, width, height, float_bits(eps), term)


@cpu_kernel_for(reference.standardise)
def standardise(
    out: Tensor, means: Tensor | None, scales: Tensor | None, x: Tensor, mean: Tensor, variance: Tensor,
    weight: Tensor | None, bias: Tensor | None, eps: float, group: int,
) -> None:  # fmt: skip
    samples, channels, places = x.shape
    last = places == 1 and not group
    rows, columns = (samples, channels) if last else (samples * channels, places)
    height = blocks(_ELEMENTS, columns)
    _standardise(
        blocks(rows, height), out, means, scales, x, mean, variance, weight, bias,
        rows, columns, channels, group, height, float_bits(eps), last,
    )  # fmt: skip
