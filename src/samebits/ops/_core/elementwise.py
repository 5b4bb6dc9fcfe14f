"""Runs a formula of `elementary/terms.py` on tensors, in one launch and with the same bits on every device."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend, broadcasting
from samebits.ops._core.dtypes import FLOATS, HALVES, INTEGERS
from samebits.ops._core.elementary.terms import Formula, trace
from samebits.ops._core.reference import elementwise as reference
from samebits.ops._core.reference.elementwise import MOST_DIMS, MOST_INPUTS, MOST_RESULTS, Operand, Walk
from samebits.ops._core.registry import Served
from samebits.ops._core.results import resized, writable
from samebits.runtime.dispatch import shares_storage

_READABLE = frozenset((*FLOATS, *INTEGERS, torch.bool))


def apply(
    formula: Formula,
    *operands: Operand,
    dtype: torch.dtype | Sequence[torch.dtype] | None = None,
    wide: bool | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
) -> Any:
    """The formula's result, or a tuple of them. Autograd doesn't see the call.

    The operands are numbers, and real tensors that broadcast. One without dimensions may be on the CPU. Each is
    converted straight to float32, or to float64 if `wide`, as it is by default where a result is. The results are
    rounded to `dtype`, by default the one that PyTorch would promote to, and have the strides that it would give.
    Or they go to `out`, which has floats of the broadcast shape. It may be an operand, but may overlap no other.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    outputs = None if out is None else [out] if isinstance(out, Tensor) else [*out]
    shape = broadcasting.shape_of(tensors + outputs if outputs else tensors)
    if shape is None:
        raise RuntimeError(f"The shapes {[list(x.shape) for x in tensors]} don't broadcast")
    if outputs:
        assert all(x.shape == shape and x.dtype in FLOATS for x in outputs)
        dtypes = [x.dtype for x in outputs]
    else:
        dtype = dtype or broadcasting.real_dtype_of(tensors)
        dtypes = [dtype] if isinstance(dtype, torch.dtype) else [*dtype]
    wide = torch.float64 in dtypes if wide is None else wide
    count = len(trace(formula, wide).results)
    assert count <= MOST_RESULTS and trace(formula, wide).inputs == len(operands) <= MOST_INPUTS
    like = outputs[0] if outputs else _leader(tensors)
    results = _run(formula, wide, operands, shape, like, dtypes * (count // len(dtypes)), outputs)
    return results[0] if count == 1 else tuple(results)


def serve(
    formula: Formula,
    *operands: Any,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    wide: bool = False,
    casts: bool = True,
) -> Served:
    """`apply` for the override of an op with one result. None for complex numbers, and where PyTorch would raise.

    `wide` asks for float64 whatever the dtype. `casts` says whether `out` may have another dtype than the result.
    """
    tensors = []
    for x in operands:
        if isinstance(x, Tensor):
            if x.dtype.is_complex:
                return None
            tensors.append(x)
        elif not isinstance(x, int | float):
            return None
    if not tensors:
        # As in `torch.div(1, 3)`.
        first = torch.tensor(float(operands[0]), dtype=torch.float64, device="cpu")
        return serve(formula, first, *operands[1:], out=out, dtype=dtype or torch.get_default_dtype(), wide=wide)
    like, shape = _leader(tensors), broadcasting.shape_of(tensors)
    dtype = dtype or broadcasting.real_dtype_of(tensors)
    if shape is None or dtype not in FLOATS:
        return None
    if not all(x.device == like.device or (x.is_cpu and not x.dim()) for x in tensors):
        return None
    wide = wide or dtype == torch.float64
    if out is None:
        return _run(formula, wide, operands, shape, like, [dtype], None)[0], "formula"
    others = [x for x in tensors if x is not out and shares_storage(x, out) and not _same_elements(x, out)]
    suits = out.dtype == dtype or (casts and (out.dtype.is_floating_point or out.dtype.is_complex))
    if not (suits and (out.device == like.device or (like.is_cpu and not shape)) and writable(out, *others)):
        return None
    if out.shape != shape:
        if any(x is out for x in tensors):
            return None
    elif not others and out.dtype in FLOATS and (out.dtype == dtype or dtype not in HALVES):
        return _run(formula, wide, operands, shape, out, [dtype], [out])[0], "formula"
    return deliver(_run(formula, wide, operands, shape, like, [dtype], None)[0], out)


def deliver(result: Tensor, out: Tensor | None) -> Served:
    """A result that was made apart, in `out` if there is one. None where PyTorch refuses that output."""
    if out is None:
        return result, "formula"
    if out.dtype != result.dtype and not torch.can_cast(result.dtype, out.dtype):
        return None
    if not (writable(out) and (out.device == result.device or (result.is_cpu and not result.dim()))):
        return None
    if out.shape != result.shape:
        resized(out, result.shape).as_strided_(result.shape, result.stride())
    return out.copy_(result), "formula"


def _leader(tensors: list[Tensor]) -> Tensor:
    """One on the device that does the work."""
    for x in tensors:
        if not x.is_cpu:
            return x
    return tensors[0]


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.stride() == b.stride()


def _run(
    formula: Formula, wide: bool, operands: Sequence[Operand], shape: Sequence[int], like: Tensor,
    dtypes: Sequence[torch.dtype], outputs: list[Tensor] | None,
) -> list[Tensor]:  # fmt: skip
    inputs = [_readable(x, like, wide) for x in operands]
    tensors, given = [x for x in inputs if isinstance(x, Tensor)], outputs or []
    count = prod(shape)
    if count == 0 or all(not x.dim() or (x.shape == shape and x.is_contiguous()) for x in (*given, *tensors)):
        outputs = outputs or [like.new_empty(shape, dtype=dtype) for dtype in dtypes]
        sizes, strides = [count], [[1 if x.dim() or not shape else 0] for x in (*outputs, *tensors)]
    else:
        strides = [broadcasting.strides_in(shape, x) for x in (*given, *tensors)]
        order = broadcasting.order_of(shape, strides)
        if outputs is None:
            packed = broadcasting.packed_in(shape, order)
            outputs = [like.new_empty_strided(shape, packed, dtype=dtype) for dtype in dtypes]
            strides = [packed] * len(outputs) + strides
        sizes, strides = broadcasting.merged(shape, order, strides)
    if len(sizes) > MOST_DIMS:
        copies = [x.expand(shape).contiguous() if isinstance(x, Tensor) else x for x in inputs]
        results = _run(formula, wide, copies, shape, like, dtypes, None)
        return [x.copy_(result) for x, result in zip(outputs, results, strict=True)]
    if count != 0:
        backend.pick(reference.run, like)(formula, wide, outputs, inputs, Walk(count, sizes, strides))
    return outputs


def _readable(x: Operand, like: Tensor, wide: bool) -> Operand:
    if not isinstance(x, Tensor):
        return float(x)
    if x.dtype in _READABLE and x.is_cpu == like.is_cpu:
        return x
    converted = x.to(torch.float64 if wide else torch.float32)
    return converted if x.is_cpu == like.is_cpu else converted.item()
