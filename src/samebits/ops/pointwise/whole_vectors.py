"""Runs an elementwise op of PyTorch's so that every element takes its vector loop.

PyTorch leaves three kinds of element to a scalar loop: those of a strided tensor, those past the last whole pair of
vectors, and likewise at the end of each thread's share. So it gets contiguous pieces of whole vectors, each too short
to be shared out.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.outputs import delivered
from samebits.runtime import numbers

# Two vectors of 1,024 bits, in half types.
_MULTIPLE = 128
# PyTorch shares out more than this among threads, and GELU more than half of it.
_PIECE = 32768


def serve(op: Any, args: tuple[Any, ...], options: dict[str, Any], out: Tensor | None, casts: bool = True) -> Served:
    tensors = [x for x in args if isinstance(x, Tensor)]
    shape = _broadcast({x.shape for x in tensors})
    if shape is None or 0 in shape or not all(x.is_cpu for x in tensors):
        return None
    given = numbers.with_wrapped(op, args)
    # Beside a tensor with dimensions, one without counts for less in type promotion, and so must stay as it is.
    places = [at for at, x in enumerate(args) if isinstance(x, Tensor) and (x.dim() or not shape)]

    def call(*operands: Tensor) -> Tensor:
        for at, x in zip(places, operands, strict=True):
            given[at] = x
        return op(*given, **options)  # type: ignore[no-any-return]

    piece = _PIECE // 2 if op is torch.ops.aten.gelu.default else _PIECE
    result = native(_in_pieces, call, [args[at] for at in places], shape, piece) if places else None
    return None if result is None else delivered(result, "whole_vectors", out, *args, casts=casts)


def _in_pieces(call: Callable[..., Tensor], operands: list[Tensor], shape: tuple[int, ...], piece: int) -> Tensor:
    order, count = [*range(len(shape))], math.prod(shape)
    in_order = all(x.is_contiguous() for x in operands)
    operands = [x if x.shape == shape else x.expand(shape) for x in operands]
    if not in_order:
        # A corner of the operands shows how PyTorch would lay out the result.
        strides = call(*(x[(slice(2),) * len(shape)] for x in operands)).stride()
        order.sort(key=lambda dim: -strides[dim])
        operands = [x.permute(order) for x in operands]
    flat, result = [x.contiguous().view(-1) for x in operands], None
    for start in range(0, count, piece):
        length = min(piece, count - start)
        part = call(*(_padded(x if length == count else x.narrow(0, start, length), length) for x in flat))
        if result is None:
            result = torch.empty_permuted(shape, order, dtype=part.dtype, device="cpu")
        result.as_strided((length,), (1,), start).copy_(part.narrow(0, 0, length))
    assert result is not None
    return result


def _broadcast(shapes: set[torch.Size]) -> tuple[int, ...] | None:
    if len(shapes) == 1:
        return tuple(*shapes)
    columns = [{*sizes} - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    return None if any(len(x) > 1 for x in columns) else tuple(max(x, default=1) for x in reversed(columns))


def _padded(piece: Tensor, length: int) -> Tensor:
    missing = -length % _MULTIPLE
    return torch.cat([piece, piece.as_strided((missing,), (0,))]) if missing else piece
