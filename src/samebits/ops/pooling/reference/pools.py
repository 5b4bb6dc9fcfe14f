"""The forward pass of max and average pooling."""

from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator

# As in `windows.Kind`. "scaled" divides by a given number.
Pooling = Literal["max", "average", "padded_average", "scaled"]


class Window(NamedTuple):
    """Along one axis. Adaptive windows have no step, and up to `taps` taps."""

    size: int = 1
    outputs: int = 1
    before: int = 0
    step: int = 1
    taps: int = 1
    gap: int = 1


def pool(
    out: Tensor, winners: Tensor | None, x: Tensor,
    how: Pooling, adaptive: bool, windows: Sequence[Window], divisor: int,
) -> None:  # fmt: skip
    """From `x[outer, *sizes, inner]`. All are contiguous. A window's elements are taken in the order of memory.

    An average adds them from +0, divides, and is rounded once. A maximum is the first of the largest, or else the last
    NaN. `winners` gets its position among the sizes, flattened, or -1 for a window that meets only padding.
    """
    x, spans = x.to(accumulator(x.dtype)), [_span(window, adaptive, x.device) for window in windows]
    total = x.new_full(out.shape, -torch.inf if how == "max" else 0)
    best = torch.full(out.shape, -1, device=x.device)
    for taps in product(*(range(window.taps) for window in windows)):
        values, position, inside = x, best.new_zeros(()), best.new_ones((), dtype=torch.bool)
        for dim, (window, (start, end), tap) in enumerate(zip(windows, spans, taps, strict=True), 1):
            place = start + tap * window.gap
            values = values.index_select(dim, place.clamp(0, window.size - 1))
            position = position[..., None] * window.size + place
            inside = inside[..., None] & (place >= 0) & (place < end.clamp(max=window.size))
        takes = inside[..., None]
        if how == "max":
            takes = takes & ((values > total) | values.isnan() | (best < 0))
            best = torch.where(takes, position[..., None], best)
        total = torch.where(takes, values if how == "max" else total + values, total)
    if winners is not None:
        winners.copy_(best)
    else:
        count = best.new_full((), divisor if how == "scaled" else 1)
        for window, (start, end) in zip(windows, spans, strict=True):
            padded = end.clamp(max=window.size + window.before) - start
            within = end.clamp(max=window.size) - start.clamp(min=0)
            count = count[..., None] * {"scaled": torch.ones_like(end), "average": within}.get(how, padded)
        total = total / count[..., None].to(total.dtype)
    out.copy_(total)


def _span(window: Window, adaptive: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each output's window starts and ends, padding included."""
    j = torch.arange(window.outputs, device=device)
    if adaptive:
        return j * window.size // window.outputs, ((j + 1) * window.size - 1) // window.outputs + 1
    start = j * window.step - window.before
    return start, start + (window.taps - 1) * window.gap + 1


def numbers(windows: Sequence[Window]) -> list[int]:
    """The fields of three axes, of which the first may be trivial."""
    return [number for window in (*[Window()] * (3 - len(windows)), *windows) for number in window]
