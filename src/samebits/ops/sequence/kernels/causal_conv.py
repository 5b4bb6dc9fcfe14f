"""Causal depthwise convolution. `reference.causal_conv` states the order of an output's taps.

A lane is one channel over a run of 8 steps, held with the steps around it as a tuple of tensors, so that a shift in
time costs nothing. The layouts differ only in how lanes are dealt out and how a run is loaded.

For the weight and bias, a lane adds its runs in order, a program adds each channel's lanes in pairs, and a last launch
adds the programs' totals.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import add_pairs, join_four, split_four, store_quickly, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, vector_for
from samebits.ops._core.reference.order import accumulator
from samebits.ops.sequence.reference import causal_conv as reference
from samebits.ops.sequence.reference.causal_conv import empty


class Tile(NamedTuple):
    """A program serves `channels` channels, `runs` runs of each at a time, and does so `rounds` times."""

    warps: int
    channels: int
    runs: int
    rounds: int


# By whether channels are last. The backward's runs and rounds, and JOIN_ROWS, fix the order of the weight's gradient.
FORWARD = {False: Tile(2, 2, 32, 8), True: Tile(1, 128, 1, 2)}
BACKWARD = {False: Tile(4, 4, 32, 8), True: Tile(2, 128, 1, 16)}
JOIN_ROWS, JOIN_COLUMNS = 32, 32
MARK_RUNS, MARK_BOUNDS = 32, 32


@triton.jit
def _span(line: tl.tensor, t: tl.tensor, time: tl.tensor, live: tl.tensor, STEPS: tl.constexpr) -> tl.tuple:
    at = t[:, None] + tl.arange(0, STEPS)[None, :]
    return line[:, None] + at, (live & (t >= 0))[:, None] & (at < time)


@triton.jit
def _load_run(
    line: tl.tensor, t: tl.tensor, time: tl.tensor, stride: tl.tensor, live: tl.tensor, RUNS: tl.constexpr
) -> tl.tuple:
    """Steps t to t + 7, with zeros outside the tensor. The compiler drops the loads of those that go unused."""
    steps = ()
    if RUNS == 1:
        for s in tl.static_range(8):
            steps += (widen(tl.load(line + (t + s) * stride, live & ((t >= 0) & (t < time - s)), other=0)),)
    elif line.dtype.element_ty.primitive_bitwidth == 16:
        pointer, mask = _span(line, t, time, live, 8)
        even, odd = tl.split(tl.reshape(widen(tl.load(pointer, mask, other=0)), (line.shape[0], 4, 2)))
        evens, odds = split_four(even), split_four(odd)
        for s in tl.static_range(4):
            steps += (evens[s], odds[s])
    else:
        # 16 bytes at a time: a wider tile would be shared between threads, and go through shared memory.
        for half in tl.static_range(2):
            pointer, mask = _span(line, t + 4 * half, time, live, 4)
            steps += split_four(widen(tl.load(pointer, mask, other=0)))
    return steps


@triton.jit
def _store_run(
    line: tl.tensor, t: tl.tensor, time: tl.tensor, stride: tl.tensor, live: tl.tensor, y: tl.tuple, RUNS: tl.constexpr
) -> None:
    if RUNS == 1:
        for s in tl.static_range(8):
            store_quickly(line + (t + s) * stride, y[s], live & (t < time - s))
    elif line.dtype.element_ty.primitive_bitwidth == 16:
        pointer, mask = _span(line, t, time, live, 8)
        tile = tl.join(join_four(y[0], y[2], y[4], y[6]), join_four(y[1], y[3], y[5], y[7]))
        store_quickly(pointer, tl.reshape(tile, (line.shape[0], 8)), mask)
    else:
        for s in tl.static_range(0, 8, 4):
            pointer, mask = _span(line, t + s, time, live, 4)
            store_quickly(pointer, join_four(y[s], y[s + 1], y[s + 2], y[s + 3]), mask)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    if z.dtype == tl.float64:
        gate = tl.sigmoid(z)
    else:
        # As accurate as Triton's division, in a third of the instructions.
        root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))
        gate = root * root
    return gate


@triton.jit
def _locate(
    channels: tl.tensor, time: tl.tensor, CHANNELS: tl.constexpr, RUNS: tl.constexpr, ROUNDS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's batch, each lane's channel and first step, and the number of rounds."""
    across, along = tl.cdiv(channels, CHANNELS).to(tl.int32), tl.cdiv(time, 8 * RUNS * ROUNDS).to(tl.int32)
    program, lane = tl.program_id(0), tl.arange(0, CHANNELS * RUNS)
    c = (program % across).to(tl.int64) * CHANNELS
    t = (program // across % along).to(tl.int64) * (8 * RUNS * ROUNDS)
    rounds = tl.minimum(tl.cdiv(time - t, 8 * RUNS), ROUNDS).to(tl.int32)
    if RUNS == 1:
        c += lane
    else:
        c += lane // RUNS
        t += lane % RUNS * 8
    return (program // across // along).to(tl.int64), c, t, rounds


@triton.jit
def _parameters(
    weight: tl.tensor, bias: tl.tensor, x: tl.tensor, c: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The weights by lag, and the bias, in the accumulator's type."""
    offset = tl.zeros(c.shape, tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    if bias is not None:
        offset += widen(tl.load(bias + c, live, other=0)).to(offset.dtype)
    factors = ()
    for lag in tl.static_range(WIDTH):
        factors += (widen(tl.load(weight + c * WIDTH + (WIDTH - 1 - lag), live, other=0)).to(offset.dtype),)
    return factors, offset


@triton.jit
def _linked(value: tl.tensor, starts: tl.tensor, STEP: tl.constexpr, LAG: tl.constexpr) -> tl.tensor:
    """The value, or zero if that step of the run and the one LAG before it lie in different sequences."""
    if starts is not None and LAG > 0:
        value = tl.where(starts & (((1 << LAG) - 1) << (9 + STEP - LAG)) == 0, value, 0)
    return value


@triton.jit
def _output(
    xs: tl.tuple, factors: tl.tuple, total: tl.tensor, starts: tl.tensor, STEP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    for lag in tl.static_range(WIDTH - 1, -1, -1):
        total = tl.fma(_linked(xs[8 + STEP - lag], starts, STEP, lag), factors[lag], total)
    return total


@Kernel
def _causal_forward(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, marks: tl.tensor,
    channels: tl.int64, time: tl.int64, x_b: tl.int64, x_line: tl.int64,
    WIDTH: tl.constexpr, SILU: tl.constexpr, VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr, RUNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    # The last dimension and the strides arrive in units of VECTOR, which shows the compiler that loads are aligned.
    channels, time = channels * (VECTOR if RUNS == 1 else 1), time * (1 if RUNS == 1 else VECTOR)
    b, c, first, rounds = _locate(channels, time, CHANNELS, RUNS, ROUNDS)
    live, x_line = c < channels, x_line * VECTOR
    factors, offset = _parameters(weight, bias, x, c, live, WIDTH)
    x += b * x_b * VECTOR + (c if RUNS == 1 else c * x_line)
    out += b * channels * time + (c if RUNS == 1 else c * time)
    for done in range(rounds):
        t = first + done * (8 * RUNS)
        starts = None if marks is None else tl.load(marks + (t >> 3), t < time, other=0)
        xs = _load_run(x, t - 8, time, x_line, live, RUNS) + _load_run(x, t, time, x_line, live, RUNS)
        results = ()
        for s in tl.static_range(8):
            z = _output(xs, factors, offset, starts, s, WIDTH)
            results += (z * _sigmoid(z) if SILU else z,)
        _store_run(out, t, time, channels, live, results, RUNS)


@Kernel
def _causal_backward(
    to_x: tl.tensor, totals: tl.tensor, grad: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    marks: tl.tensor,
    channels: tl.int64, time: tl.int64, x_b: tl.int64, x_line: tl.int64, grad_b: tl.int64, grad_line: tl.int64,
    WIDTH: tl.constexpr, SILU: tl.constexpr, VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr, RUNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    channels, time = channels * (VECTOR if RUNS == 1 else 1), time * (1 if RUNS == 1 else VECTOR)
    b, c, first, rounds = _locate(channels, time, CHANNELS, RUNS, ROUNDS)
    live, x_line, grad_line = c < channels, x_line * VECTOR, grad_line * VECTOR
    factors, offset = _parameters(weight, bias, x, c, live, WIDTH)
    x += b * x_b * VECTOR + (c if RUNS == 1 else c * x_line)
    grad += b * grad_b * VECTOR + (c if RUNS == 1 else c * grad_line)
    to_x += b * channels * time + (c if RUNS == 1 else c * time)
    # For each lag, and last for the bias.
    sums = ()
    for _ in tl.static_range(WIDTH + 1):
        sums += (tl.zeros_like(offset),)
    for done in range(rounds):
        t = first + done * (8 * RUNS)
        left = tl.minimum(time - t, 16).to(tl.int32)
        starts = None if marks is None else tl.load(marks + (t >> 3), t < time, other=0)
        xs, grads = (), ()
        for run in tl.static_range(3):
            xs += _load_run(x, t + 8 * (run - 1), time, x_line, live, RUNS)
        for run in tl.static_range(2):
            grads += _load_run(grad, t + 8 * run, time, grad_line, live, RUNS)

        # The gradients before the activation, for this run and for the later steps that it feeds.
        slopes = ()
        for s in tl.static_range(7 + WIDTH):
            slope = grads[s]  # type: ignore[var-annotated]
            if SILU:
                z = _output(xs, factors, offset, starts, s, WIDTH)
                gate = _sigmoid(z)
                slope = tl.where(left > s, slope * tl.fma(z * gate, 1 - gate, gate), 0)
            slopes += (slope,)

        results = ()
        for s in tl.static_range(8):
            total = tl.zeros_like(offset)
            for lag in tl.static_range(WIDTH):
                total = tl.fma(_linked(slopes[s + lag], starts, s + lag, lag), factors[lag], total)
            results += (total,)
        _store_run(to_x, t, time, channels, live, results, RUNS)

        updated = ()
        for lag in tl.static_range(WIDTH + 1):
            total = sums[lag]
            for s in tl.static_range(8):
                if lag == WIDTH:
                    total += slopes[s]
                else:
                    # Past the end a slope is zero, but what it multiplies may be infinite.
                    tap = _linked(xs[8 + s - lag], starts, s, lag)
                    total = tl.where(left > s, tl.fma(slopes[s], tap, total), total)
            updated += (total,)
        sums = updated

    across = tl.cdiv(channels, CHANNELS).to(tl.int32)
    own = (tl.program_id(0) % across).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    totals += (tl.program_id(0) // across).to(tl.int64) * (WIDTH + 1) * channels + own
    for lag in tl.static_range(WIDTH + 1):
        tl.store(totals + lag * channels, tl.reshape(add_pairs(sums[lag], CHANNELS, RUNS), (CHANNELS,)), own < channels)


@Kernel
def _join_totals(
    to_weight: tl.tensor, to_bias: tl.tensor, totals: tl.tensor, rows: tl.int64, channels: tl.int64, width: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Row r goes to accumulator r % ROWS, in order, and those are added in pairs."""
    column, columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None], (width + 1) * channels
    total = tl.zeros((COLUMNS, ROWS), totals.dtype.element_ty)
    for top in range(0, rows, ROWS):
        row = top + tl.arange(0, ROWS)[None, :]
        total += tl.load(totals + row * columns + column, (row < rows) & (column < columns), other=0)
    total = add_pairs(total, COLUMNS, ROWS)
    lag, c = column // channels, column % channels
    store_rounded(to_weight + c * width + (width - 1 - lag), total, lag < width)
    store_rounded(to_bias + c, total, lag == width)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@Kernel
def _mark_starts(
    marks: tl.tensor, bounds: tl.tensor, count: tl.int64, time: tl.int64, RUNS: tl.constexpr, BOUNDS: tl.constexpr
) -> None:
    """Bit i of a run's mark says that a sequence starts i - 8 steps after the run does."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    found = tl.zeros((RUNS, BOUNDS), tl.int32)
    for first in range(0, count, BOUNDS):
        # The last bound is read again in place of those past the end.
        at = tl.minimum(first + tl.arange(0, BOUNDS), count - 1)
        start, earlier = tl.load(bounds + at), tl.load(bounds + at - 1, at > 0, other=0)
        sound = (start >= earlier) & ((at > 0) | (start == 0)) & ((at < count - 1) | (start == time))
        tl.device_assert(sound, "samebits: cu_seqlens must ascend from 0 to the number of steps")
        bit = start[None, :] - run[:, None] * 8 + 8
        found |= tl.where((bit >= 0) & (bit < 24), 1 << (bit & 31).to(tl.int32), 0)
    tl.store(marks + run, tl.reduce(found, 1, _either), run * 8 < time)


def _marks(cu_seqlens: Tensor | None, time: int) -> Tensor | None:
    if cu_seqlens is None:
        return None
    marks = cu_seqlens.new_empty(blocks(time, 8), dtype=torch.int32)
    programs = blocks(marks.size(0), MARK_RUNS)
    _mark_starts(programs, 4, marks, cu_seqlens.contiguous(), cu_seqlens.size(0), time, MARK_RUNS, MARK_BOUNDS)
    return marks


def _arranged(x: Tensor, channels_last: bool) -> Tensor:
    return x if x.stride(1 if channels_last else 2) == 1 else empty(x, channels_last).copy_(x)


def _sizes(channels_last: bool, *tensors: Tensor) -> tuple[int, list[int]]:
    """The elements in one load; and the channels, steps and each tensor's two other strides, for the kernels."""
    batch, channels, time = tensors[0].shape
    strides = [s for x in tensors for s in (x.stride(0) if batch > 1 else 0, x.stride(2 if channels_last else 1))]
    vector = vector_for(tensors[0], channels if channels_last else time, *strides)
    sides = [channels // vector, time] if channels_last else [channels, time // vector]
    return vector, sides + [stride // vector for stride in strides]


def _grid(x: Tensor, tile: Tile) -> tuple[int, int]:
    """Programs along batch and time, and across channels."""
    return x.size(0) * blocks(x.size(2), 8 * tile.runs * tile.rounds), blocks(x.size(1), tile.channels)


@kernel_for(reference.forward)
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool, channels_last: bool
) -> Tensor:
    x, out, tile = _arranged(x, channels_last), empty(x, channels_last), FORWARD[channels_last]
    (vector, sizes), (down, across) = _sizes(channels_last, x), _grid(x, tile)
    _causal_forward(
        down * across, tile.warps, out, x, weight.contiguous(), None if bias is None else bias.contiguous(),
        _marks(cu_seqlens, x.size(2)), *sizes, weight.size(1), silu, vector, *tile[1:],
    )  # fmt: skip
    return out


@kernel_for(reference.backward)
def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None,
    silu: bool, channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    x, grad, tile = _arranged(x, channels_last), _arranged(grad, channels_last), BACKWARD[channels_last]
    (vector, sizes), (down, across), (channels, width) = _sizes(channels_last, x, grad), _grid(x, tile), weight.shape
    to_x, totals = empty(x, channels_last), x.new_empty(down, width + 1, channels, dtype=accumulator(x.dtype))
    _causal_backward(
        down * across, tile.warps, to_x, totals, grad, x, weight.contiguous(),
        None if bias is None else bias.contiguous(), _marks(cu_seqlens, x.size(2)),
        *sizes, width, silu, vector, *tile[1:],
    )  # fmt: skip
    to_weight, to_bias = weight.new_empty(channels, width), (x if bias is None else bias).new_empty(channels)
    programs = blocks((width + 1) * channels, JOIN_COLUMNS)
    _join_totals(programs, 4, to_weight, to_bias, totals, down, channels, width, JOIN_ROWS, JOIN_COLUMNS)
    return to_x, to_weight, to_bias
