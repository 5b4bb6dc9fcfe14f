"""Launches the activations' kernel."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.pointwise.reference import activation as reference

_BLOCK = 8192
_activate = CpuKernel(__file__, "activate", ["BLOCK", "FUNCTION", "PARAMETERS"])


@cpu_kernel_for(reference.activate)
def activate(out: Tensor, x: Tensor, factor: Tensor | None, name: str, parameters: tuple[float, ...]) -> None:
    count, numbers = x.numel(), [*map(float_bits, parameters), 0, 0, 0][:3]
    _activate(blocks(count, _BLOCK), out, x, factor, count, *numbers, _BLOCK, f"vector_{name}", len(parameters))
