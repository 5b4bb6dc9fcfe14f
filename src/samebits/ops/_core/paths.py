"""Picks the mechanism for a scatter: `out[o, index[o, e, w], w]` receives `src[o, e, w]`.

A choice that can change bits looks at shapes and dtypes only. Strides and devices choose among paths of equal bits.
Across batches there is no such choice: a destination's terms form one chain.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import BITS, FLOATS
from samebits.ops._core.grouping import group, group_index, in_chains, keys_of, reduce_by_index
from samebits.ops._core.reference.chain import chain_reduce, every_segment
from samebits.ops._core.reference.fixed_point import fixed_point_sum
from samebits.ops._core.reference.order import Old, Reduce, Segments, accumulator, bin_span
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops._core.reference.terms import integer_sum, last_write
from samebits.ops._core.refusing import refuse
from samebits.runtime.dispatch import shares_storage

WIDE = 16  # from this width on, sorting costs less than an atomic for each element
_FEW_TERMS = 1 << 14
_MOST_BINNED = 1 << 22  # destinations in one fixed-point pass
_MOST_SORTED = 1 << 28  # keys in one sort
_MOST_SPARE_CLAIMS = 1 << 20

_BINNED = (torch.float32, torch.bfloat16, torch.float16)


class Rule(NamedTuple):
    """How terms combine."""

    reduce: Reduce
    old: Old = "include"
    wrap: bool = False  # negative indices count from the end
    alpha: complex = 1
    unique: bool = False  # the caller knows that no two terms meet


def scatter_into(out: Tensor, index: Tensor, src: Tensor, rule: Rule, segments: Segments | None = None) -> str:
    """Update `out` and return the mechanism's name. `segments`, if given, are those of an index shared by all rows."""
    if not src.numel():
        return "empty"
    if not out.size(1):
        raise IndexError("every index is out of bounds for a dimension of size 0")
    dtype = out.dtype
    if rule.reduce == "last" and dtype.itemsize in BITS:
        return _write(out.view(BITS[dtype.itemsize]), index, src.view(BITS[dtype.itemsize]), rule)
    if dtype.is_complex and rule.reduce != "prod":
        return _by_parts(out, index, src, rule, segments)
    if dtype.is_complex:
        refuse("A scatter's product", f"in {dtype}")
    if dtype == torch.bool:
        out, src = out.view(torch.uint8), (src if rule.alpha else src & False).view(torch.uint8)
        rule = rule._replace(reduce="amax" if rule.reduce in ("sum", "amax") else "amin", alpha=1)
    elif rule.alpha != 1 and not dtype.is_floating_point:
        src, rule = src * int(rule.alpha.real), rule._replace(alpha=1)

    if rule.reduce == "sum" and rule.old == "include":
        if dtype in (torch.int32, torch.int64):
            backend.pick(integer_sum, out)(out, index, src, rule.wrap)
            return "integer"
        if dtype in _BINNED and _suits_bins(out, src) and not in_chains():
            return _binned(out, index, src, rule)
    return _ordered(out, index, src, rule, segments)


def _by_parts(out: Tensor, index: Tensor, src: Tensor, rule: Rule, segments: Segments | None) -> str:
    real, imag, alpha = src.real, src.imag, rule.alpha
    if alpha.imag:
        real, imag, alpha = real * alpha.real - imag * alpha.imag, real * alpha.imag + imag * alpha.real, 1
    rule = rule._replace(alpha=alpha.real)
    scatter_into(out.real, index, real, rule, segments)
    return scatter_into(out.imag, index, imag, rule, segments)


def _write(out: Tensor, index: Tensor, src: Tensor, rule: Rule) -> str:
    contested = not rule.unique and src.size(1) > 1 and src.stride(1) != 0
    if contested and index.size(0) == index.size(2) == 1 and backend.has_kernels(out):
        from samebits.ops._core.kernels.small import small_reduce

        if small_reduce(out, index, src, "last", rule.old, rule.wrap, None, False):
            return "small"
    claims = index.size(0) * out.size(1) * index.size(2)
    if contested and claims > 8 * src.numel() + _MOST_SPARE_CLAIMS:
        return _ordered(out, index, src, rule, None)
    backend.pick(last_write, out)(out, index, src, rule.wrap, contested)
    return "last_write"


def _suits_bins(out: Tensor, src: Tensor) -> bool:
    _, terms, width = src.shape
    if width >= WIDE or src.numel() <= _FEW_TERMS:
        return False
    # At most four bins for each term keeps scratch memory near that of a sort.
    size = out.size(1)
    return size * (256 // bin_span(terms)) <= 4 * terms and size * width <= _MOST_BINNED


def _binned(out: Tensor, index: Tensor, src: Tensor, rule: Rule) -> str:
    if rule.alpha != 1:
        src = src.float() * _scale(src, rule.alpha)
    for part in _slabs(out, index, src, 0, _MOST_BINNED // (out.size(1) * out.size(2))):
        backend.pick(fixed_point_sum, out)(*part, rule.wrap)
    return "fixed_point"


def _ordered(out: Tensor, index: Tensor, src: Tensor, rule: Rule, segments: Segments | None) -> str:
    outer, terms, width = index.shape
    if width > 1:
        outer = src.size(0)
    if outer * terms * width > _MOST_SORTED:
        # Rows and columns are independent. Terms are too if each slab can build on the one before.
        chains = rule.old == "include" and rule.reduce != "mean" and not in_chains()
        dim = 1 if terms > _MOST_SORTED and chains else 0 if outer > 1 else 2 if width > 1 else None
        if dim is not None:
            step = _MOST_SORTED if dim == 1 else max(_MOST_SORTED * src.size(dim) // (outer * terms * width), 1)
            for part in _slabs(out, index, src, dim, step):
                _ordered(*part, rule, None)
            return "segment"
    if outer == width == 1:
        return _shared(out, index, None, src, rule, segments)

    # Give each (o, w) destinations of its own, which leaves one index shared by all rows.
    keys = keys_of(index.expand(outer, terms, width), out.size(1), rule.wrap)
    shape = (1, -1, src.size(2) // width)
    flat = out.reshape(shape)
    mechanism = _shared(flat, keys.view(1, -1, 1), keys, src.reshape(shape), rule, None)
    if not shares_storage(flat, out):
        out.copy_(flat.view(out.shape))
    return mechanism


def _shared(out: Tensor, index: Tensor, keys: Tensor | None, src: Tensor, rule: Rule, segments: Segments | None) -> str:
    scale = None if rule.alpha == 1 else _scale(src, rule.alpha)
    # Triton has no complex type, and only a product cannot be taken by parts.
    kernels = not out.is_complex() and backend.has_kernels(out)
    chained = out.dtype in FLOATS and rule.reduce != "last" and in_chains()
    if segments is None and kernels:
        from samebits.ops._core.kernels.small import small_reduce

        if small_reduce(out, index, src, rule.reduce, rule.old, rule.wrap, scale, chained):
            return "chain" if chained else "small"
    weights = None if scale is None else scale.expand(1, src.size(1))
    if chained:
        if segments is None and out.is_cpu and out.size(1) <= 16 * src.size(1):
            segments = backend.pick(every_segment, out)(index, out.size(1), rule.wrap)
        segments = segments or group_index(index, out.size(1), rule.wrap)
        backend.pick(chain_reduce, out)(out, src, segments, rule.reduce, rule.old, None, weights)
        return "chain"
    if segments is None and keys is None and kernels:
        reduce_by_index(out, index, src, rule.reduce, rule.old, rule.wrap, None, weights)
        return "segment"
    if segments is None:
        segments = group(keys_of(index, out.size(1), rule.wrap) if keys is None else keys, out.size(1))
    backend.pick(segment_reduce, out, kernels)(out, src, segments, rule.reduce, rule.old, None, weights)
    return "segment"


def _scale(src: Tensor, alpha: complex) -> Tensor:
    return src.new_full((1,), alpha.real, dtype=accumulator(src.dtype))


def _slabs(out: Tensor, index: Tensor, src: Tensor, dim: int, step: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    total = src.size(dim)
    if total <= step:
        yield out, index, src
        return
    for start in range(0, total, step):
        span = (dim, start, min(step, total - start))
        yield (
            out if dim == 1 else out.narrow(*span),
            index.narrow(*span) if index.size(dim) > 1 else index,
            src.narrow(*span),
        )
