"""Attention on a CPU, with the reference's bits."""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.attention.layouts import in_rows, steps_of, with_dense_rows
from samebits.ops.attention.reference import forward as reference

# Rows in one program. `forward.c` has the same number.
_ROWS = 32
_find_spans = CpuKernel(__file__, "find_spans")
_attend = CpuKernel(__file__, "attend")


@backend.cpu_kernel_for(reference.attend)
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, diagonal: int, scale: float,
    out: Tensor, logsumexp: Tensor,
) -> None:  # fmt: skip
    (samples, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    spans, mask_steps = None, [0] * 6
    if mask is not None:
        mask = in_rows(mask, queries, keys, diagonal)
        spans = spans_of(mask, diagonal)
        mask_steps = steps_of(mask) + steps_of(spans)
    query, key, value = map(with_dense_rows, (query, key, value))
    _attend(
        samples * key_heads * blocks(heads // key_heads * queries, _ROWS),
        query, key, value, mask, spans, out, logsumexp,
        float_bits(scale), float_bits(reference.LOWEST_LOGSUMEXP),
        heads, key_heads, queries, keys, diagonal, width, value_width,
        *steps_of(query), *steps_of(key), *steps_of(value), *steps_of(out), *mask_steps,
    )  # fmt: skip


def spans_of(mask: Tensor, diagonal: int) -> Tensor:
    samples, heads, queries, keys = mask.shape
    spans, rows = mask.new_empty((samples, heads, queries, 3), dtype=torch.int64), samples * heads * queries
    gap = float_bits(reference.hiding_gap(mask.dtype))
    _find_spans(blocks(rows, _ROWS), mask, spans, gap, rows, heads, queries, keys, diagonal, *steps_of(mask))
    return spans
