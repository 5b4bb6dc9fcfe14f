"""Attention across hardware on a GPU, with the reference's bits. No tile's shape moves one."""

from typing import Any, NamedTuple

from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.kernels.launch import block_for, blocks, float_bits
from samebits.ops.attention.kernels import packing
from samebits.ops.attention.kernels.portable_backward import key_gradients, query_gradients
from samebits.ops.attention.kernels.portable_forward import attend_in_chains
from samebits.ops.attention.kernels.spans import spans_of
from samebits.ops.attention.layouts import in_rows, steps_of
from samebits.ops.attention.reference import portable as reference
from samebits.ops.attention.reference.forward import hiding_gap
from samebits.ops.attention.reference.portable import Options


class Tile(NamedTuple):
    """Queries and keys, both from 16 to `packing.UNIT`, and the most columns of a result that one program has."""

    rows: int
    keys: int
    columns: int
    warps: int


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile


NARROW = Tiles(Tile(64, 32, 64, 4), Tile(64, 32, 64, 4), Tile(32, 64, 64, 4))
WIDE = Tiles(Tile(64, 64, 128, 8), Tile(64, 64, 128, 8), Tile(64, 64, 128, 8))
# For a few queries, as in decoding.
SHORT = Tiles(Tile(16, 32, 128, 4), Tile(16, 32, 128, 4), Tile(16, 32, 128, 4))


def _line(x: Tensor) -> int:
    """The width of its packed rows, which every tile's columns divide or exceed."""
    width = x.shape[3]
    return max(16, block_for(width, 128)) if width <= 128 else blocks(width, 128) * 128


def _tiles(query: Tensor, value: Tensor) -> Tiles:
    if query.shape[2] <= 16:
        return SHORT
    return NARROW if query.shape[3] <= 64 and value.shape[3] <= 64 else WIDE


def _in_fours(mask: Tensor, keys: int) -> Tensor:
    """With rows that can be read four keys at a time, to their ends."""
    mask = in_rows(mask, 1, keys, keys)
    if keys % 4 == 0 and not any(step % 4 for step in steps_of(mask)):
        return mask
    return mask.new_empty((*mask.shape[:3], blocks(keys, 4) * 4))[..., :keys].copy_(mask)


def _shared(
    query: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> tuple[tuple[Tensor | None, ...], list[int], list[Any]]:
    """The mask with its spans, and the first sizes and constants of every kernel."""
    (_, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    spans, steps, gap = None, [0] * 6, None
    if mask is not None:
        mask, gap = in_rows(_in_fours(mask, keys), queries, keys, options.diagonal), hiding_gap(mask.dtype)
        spans = spans_of(mask, options.diagonal)
        steps = steps_of(mask) + steps_of(spans)
    sizes = [float_bits(options.scale), options.threshold, float_bits(options.factor), options.seed, options.call]
    sizes += heads, heads // key_heads, queries, keys, options.diagonal, *steps
    return (mask, spans), sizes, [width, _line(query), value_width, _line(value), gap, options.threshold > 0]


@backend.kernel_for(reference.attend)
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor
) -> None:
    (samples, heads, queries, _), (masks, sizes, constants) = query.shape, _shared(query, value, mask, options)
    value_rows, spoiled = packing.as_marked_rows(value, _line(value))
    packed = packing.as_rows(query, _line(query), False), packing.as_columns(key, _line(key)), value_rows
    tile = _tiles(query, value).forward
    attend_in_chains(
        samples * heads * blocks(queries, tile.rows) * blocks(_line(value), tile.columns), tile.warps,
        *packed, *masks, spoiled, value, out, statistics, *sizes, *value.stride(), *steps_of(out),
        *constants, reference.segments(query.dtype)[0], *tile[:3],
    )  # fmt: skip


@backend.kernel_for(reference.gradients)
def gradients(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor,
    grad: Tensor, to_query: Tensor, to_key: Tensor, to_value: Tensor, to_scores: Tensor | None,
) -> None:  # fmt: skip
    (samples, heads, queries, _), (masks, sizes, constants) = query.shape, _shared(query, value, mask, options)
    line, value_line, (_, by_query, by_key) = _line(query), _line(value), _tiles(query, value)
    key_rows, key_columns = packing.both_ways(key, line)
    rows = packing.as_rows(query, line, True), packing.as_rows(grad, value_line, True)
    tensors = *rows, key_columns, packing.as_columns(value, value_line), packing.summaries_of(grad, out, statistics)
    constants.append(reference.segments(query.dtype)[1])
    query_gradients(
        samples * heads * blocks(queries, by_query.rows) * blocks(line, by_query.columns), by_query.warps,
        *tensors, *masks, key_rows, to_query, to_scores, *sizes, *steps_of(to_query), *constants, *by_query[:3],
    )  # fmt: skip
    parts = blocks(max(line, value_line), by_key.columns)
    key_gradients(
        samples * key.shape[1] * blocks(key.shape[2], by_key.keys) * parts, by_key.warps,
        *tensors, *masks, to_key, to_value, *sizes, *steps_of(to_key), *steps_of(to_value),
        reference.segment_of(queries), *constants, *by_key[:3],
    )  # fmt: skip
