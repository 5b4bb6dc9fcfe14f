"""Device functions that say which outputs an input fed along one axis, and with what weight.

An axis is the tuple (size, outputs, before, step, width, scale) of `reference.windows.Axis`. Nothing is tabulated, so
there is no state to keep between calls, streams or captured graphs.
"""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import divide


@triton.jit
def span(i: tl.tensor, axis: tl.tuple, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and last of the candidates that `tap` is to be asked about."""
    size, outputs, before, step, width, scale = axis
    if KIND == "reflect":
        # Three candidates: the mirror image before, the element itself, and the mirror image after.
        first = tl.where((i > 0) & (i <= before), 0, 1).to(i.dtype)
        last = tl.where((i < size - 1) & (before + 2 * (size - 1) - i < outputs), 2, 1).to(i.dtype)
    elif KIND == "adaptive":
        first, last = i * outputs // size, ((i + 1) * outputs - 1) // size
    else:
        if KIND == "replicate":
            first, last = i + before, i + before
        elif KIND == "average" or KIND == "padded_average" or KIND == "scaled":
            first, last = tl.maximum(i + before - width + step, 0) // step, (i + before) // step
        else:
            first, last = _resized_span(i, outputs, before, scale, KIND)
        if KIND == "replicate" or KIND == "linear" or KIND == "cubic":
            # Outputs past an edge read it. Before the first pixel, linear ones read the second too, with weight 0.
            first = tl.where(i <= (1 if KIND == "linear" else 0), 0, first)
            last = tl.where(i == size - 1, outputs - 1, last)
        first, last = tl.maximum(first, 0), tl.minimum(last, outputs - 1)
    return first, last


@triton.jit
def _resized_span(
    i: tl.tensor, outputs: tl.tensor, before: tl.tensor, scale: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    reach = scale * 0 + (2 if KIND == "cubic" or KIND == "smooth_cubic" else 1)
    if KIND == "smooth_linear" or KIND == "smooth_cubic":
        # PyTorch's window may end half a pixel past the filter's.
        reach = reach * tl.maximum(scale, 1) + 0.5
    half, end = before.to(scale.dtype) * 0.5, outputs.to(scale.dtype)
    centre, each = i.to(scale.dtype) + half, divide(scale * 0 + 1, tl.maximum(scale, 1e-12))
    first = tl.minimum(tl.maximum((centre - reach) * each - half, 0), end).to(i.dtype)
    last = tl.minimum((centre + reach) * each - half, end).to(i.dtype) + 1
    rounding = outputs >> 20  # of float32 positions, in outputs
    return first - rounding, last + rounding


@triton.jit
def tap(
    i: tl.tensor, k: tl.tensor, live: tl.tensor, axis: tl.tuple, totals: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Candidate k's output and weight, and whether it did read input i."""
    size, outputs, before, step, width, scale = axis
    j, weight = k, tl.full(k.shape, 1, scale.dtype)
    if KIND == "reflect":
        j = before + tl.where(k == 0, -i, tl.where(k == 1, i, 2 * (size - 1) - i))
        live &= (j >= 0) & (j < outputs)
    elif KIND == "scaled":
        weight *= scale
    elif KIND == "adaptive":
        weight = divide(weight, (((j + 1) * size - 1) // outputs + 1 - j * size // outputs).to(scale.dtype))
    elif KIND == "average" or KIND == "padded_average":
        start = j * step - before
        end = tl.minimum(start + width, size + before)
        length = end - start if KIND == "padded_average" else tl.minimum(end, size) - tl.maximum(start, 0)
        weight = divide(weight, length.to(scale.dtype))
    elif KIND == "linear" or KIND == "cubic":
        weight, read = _interpolated(i, j, size, before, scale, KIND == "cubic")
        live &= read
    elif KIND != "replicate":
        centre, first, end = smooth_window(j, size, scale, KIND)
        live &= (i >= first) & (i < end)
        weight = divide(smooth_filter(i, centre, scale, KIND), tl.load(totals + j, live, other=1))
    return j, weight, live


@triton.jit
def _interpolated(
    i: tl.tensor, j: tl.tensor, size: tl.tensor, before: tl.tensor, scale: tl.tensor, CUBIC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    half = before.to(scale.dtype) * 0.5
    place = (j.to(scale.dtype) + half) * scale - half
    if not CUBIC:
        place = tl.maximum(place, 0)
    start = tl.where(place < 0, -1, place.to(i.dtype))
    t = place - start.to(place.dtype)
    if CUBIC:
        shares = (_far(t + 1, -0.75), _near(t, -0.75), _near(1 - t, -0.75), _far((1 - t) + 1, -0.75))
        start -= 1
    else:
        shares = (1 - t, t)
    weight, read = tl.zeros_like(t), j != j
    for k in tl.static_range(4 if CUBIC else 2):
        hit = tl.minimum(tl.maximum(start + k, 0), size - 1) == i
        weight, read = tl.where(hit, weight + shares[k], weight), read | hit
    return weight, read


@triton.jit
def smooth_window(
    j: tl.tensor, size: tl.tensor, scale: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An antialiased output's centre, and the start and end of its inputs."""
    centre = (j.to(scale.dtype) + 0.5) * scale
    reach = tl.maximum(scale, 1) * (2 if KIND == "smooth_cubic" else 1)
    first, end = ((centre - reach) + 0.5).to(j.dtype), ((centre + reach) + 0.5).to(j.dtype)
    return centre, tl.maximum(first, 0), tl.minimum(end, size)


@triton.jit
def smooth_filter(i: tl.tensor, centre: tl.tensor, scale: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    x = tl.abs(((i.to(scale.dtype) - centre) + 0.5) * divide(scale * 0 + 1, tl.maximum(scale, 1)))
    if KIND == "smooth_cubic":
        weight = tl.where(x < 1, _near(x, -0.5), tl.where(x < 2, _far(x, -0.5), 0))
    else:
        weight = tl.maximum(1 - x, 0)
    return weight


@triton.jit
def _near(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return (x * (A + 2) - (A + 3)) * x * x + 1


@triton.jit
def _far(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return ((x * A - 5 * A) * x + 8 * A) * x - 4 * A
