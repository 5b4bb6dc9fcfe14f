"""Attention across hardware on a CPU, with the reference's bits."""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.attention.cpu.forward import spans_of
from samebits.ops.attention.layouts import in_rows, steps_of, with_dense_rows
from samebits.ops.attention.reference import portable as reference
from samebits.ops.attention.reference.portable import Options
from samebits.runtime.plans.sizes import needs_python

# Queries in one program of the forward pass. `portable.c` has the same number.
_STRETCH = 256
_attend = CpuKernel(__file__, "attend", ["SEGMENT", "LEAST"])
_gradients = CpuKernel(__file__, "gradients", ["SEGMENT", "LEAST"])


@backend.cpu_kernel_for(reference.attend)
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor
) -> None:
    (samples, heads, queries, _), key_heads = query.shape, key.shape[1]
    tensors, sizes = _arguments(query, key, value, mask, options, out)
    programs = samples * key_heads * blocks(heads // key_heads * queries, _STRETCH)
    _attend(programs, *tensors, statistics, *sizes, reference.segments(query.dtype)[0], reference.LEAST)


@backend.cpu_kernel_for(reference.gradients)
def gradients(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor,
    grad: Tensor, to_query: Tensor, to_key: Tensor, to_value: Tensor, to_scores: Tensor | None,
) -> None:  # fmt: skip
    tensors, sizes = _arguments(query, key, value, mask, options, with_dense_rows(out))
    more, key_heads = (with_dense_rows(grad), to_query, to_key, to_value), key.shape[0] * key.shape[1]
    parts = _parts(key_heads, query.shape[2], key.shape[2])
    _gradients(
        key_heads * (1 if parts == 1 else 2 * parts), *tensors, statistics, *more, to_scores,
        *sizes, *(step for x in more for step in steps_of(x)), parts, reference.segment_of(query.shape[2]),
        reference.segments(query.dtype)[1], reference.LEAST,
    )  # fmt: skip


def _parts(key_heads: int, queries: int, keys: int) -> int:
    """Threads that share a head of keys compute its scores twice, which pays if most would idle. No bit moves."""
    if queries <= _STRETCH or keys <= _STRETCH:
        return 1
    needs_python("the number of threads")
    return max(1, torch.get_num_threads() // key_heads)


def _arguments(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor
) -> tuple[list[Tensor | None], list[int]]:
    """The tensors and the sizes with which both kernels begin."""
    (_, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    spans, steps = None, [0] * 6
    if mask is not None:
        mask = in_rows(mask, queries, keys, options.diagonal)
        spans = spans_of(mask, options.diagonal)
        steps = steps_of(mask) + steps_of(spans)
    query, key, value = map(with_dense_rows, (query, key, value))
    sizes = [float_bits(options.scale), options.threshold, float_bits(options.factor), options.seed, options.call]
    sizes += heads, key_heads, queries, keys, options.diagonal, width, value_width, *steps
    sizes += (step for x in (query, key, value, out) for step in steps_of(x))
    return [query, key, value, mask, spans, out], sizes
