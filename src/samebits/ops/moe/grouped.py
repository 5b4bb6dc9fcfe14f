"""A matrix product for each expert's rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.arguments import autocast, expect
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.refusing import in_backward, in_forward
from samebits.ops._core.registry import Served, implements
from samebits.ops.matmul.ops import multiply
from samebits.ops.moe.reference import grouped as reference
from samebits.runtime import custom_ops, level, usage

Product = Callable[[Tensor, Tensor, Tensor], Tensor]

# PyTorch sets its groups up in one thread block.
_MOST_NATIVE_GROUPS = 1023


@cache
def _has_native_kernel(device: torch.device) -> bool:
    """On other cards, and for other dtypes, PyTorch reads the offsets on the host and loops."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _multiply(plain: Product, a: Tensor, b: Tensor, offsets: Tensor, *shape: int) -> Tensor:
    """`reference.product` or `reference.outer`. Only dtypes, shapes and the card's generation choose the path."""
    if not (a.numel() and b.numel() and offsets.numel()):
        return a.new_zeros(shape)
    tiled = a.dtype != torch.float64 and not backend.before_ampere(a.device) and backend.has_kernels(a)
    tiled = tiled and level.current is not level.Level.HARDWARE
    by_row = level.current >= level.Level.BATCHES and not in_backward()
    if by_row and not tiled:
        # Outside `native`, each group's product is ours.
        usage.count("grouped_mm", "tiles")
        return plain(a, b, offsets)
    fits = offsets.size(0) <= _MOST_NATIVE_GROUPS and all(size % 8 == 0 for size in (*a.shape[1:], *b.shape[1:]))
    # PyTorch's kernel picks its tiles by the number of rows.
    if tiled and not by_row and a.dtype == torch.bfloat16 and fits and _has_native_kernel(a.device):
        from samebits.ops.moe.kernels.grouped import native_outer, native_product

        usage.count("grouped_mm", "native")
        return (native_product if plain is reference.product else native_outer)(a, b, offsets.contiguous())
    usage.count("grouped_mm", "tiles")
    return backend.pick(plain, a, tiled)(a, b, offsets.contiguous())


@implements("_grouped_mm", across="hardware", devices=("CUDA", "CPU"))
@implements("_grouped_mm", across="batches", devices=("CUDA", "CPU"), only_if=in_forward)
def grouped_in_aten(
    a: Tensor, b: Tensor, offsets: Tensor | None = None, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Served:
    """The offsets divide the side of a 2-D factor that the other lacks, or the summed side if both are 2-D."""
    if bias is not None or dtype not in (None, a.dtype) or a.dtype not in FLOATS or {a.dim(), b.dim()} - {2, 3}:
        return None
    if offsets is None:
        return multiply("grouped_mm", a, b, rank=3)
    if (offsets.dim(), offsets.dtype, offsets.device) != (1, torch.int32, a.device):
        return None
    if (a.dtype, a.device, a.size(-1)) != (b.dtype, b.device, b.size(-2)):
        return None
    if a.dim() == b.dim() == 2:
        return _multiply(reference.outer, a.T, b, offsets, offsets.size(0), a.size(0), b.size(1)), "groups"
    rows, weight = (a, b) if a.dim() == 2 else (b.mT, a.mT)
    if rows.dim() == 3 or weight.size(0) != offsets.size(0):
        return None
    result = _multiply(reference.product, rows, weight, offsets, rows.size(0), weight.size(2))
    return result if a.dim() == 2 else result.T.contiguous(), "groups"


@torch.library.custom_op("samebits::grouped_mm", mutates_args=())
def _product_op(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _multiply(reference.product, x, weight, offsets, x.size(0), weight.size(2))


@_product_op.register_fake
def _(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty(x.size(0), weight.size(2))


@torch.library.custom_op("samebits::grouped_outer", mutates_args=())
def _outer_op(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return _multiply(reference.outer, a, b, offsets, offsets.size(0), a.size(1), b.size(1))


@_outer_op.register_fake
def _(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(offsets.size(0), a.size(1), b.size(1))


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight, offsets = ctx.saved_tensors
    to_x = _product(grad, weight.mT, offsets) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return to_x, None, None
    # In the weight's own layout, or autograd would copy it.
    return to_x, _outer(grad, x, offsets).mT if weight.stride(1) == 1 else _outer(x, grad, offsets), None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, offsets = ctx.saved_tensors
    return _product(b, grad.mT, offsets), _product(a, grad, offsets), None


_product = custom_ops.served(_product_op, _product_backward, _remember)
_outer = custom_ops.served(_outer_op, _outer_backward, _remember)


def grouped_mm(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`input[offsets[g - 1]:offsets[g]] @ weight[g]` for each group g of [rows, inner] and [groups, inner, columns].

    Rows after the last offset give zeros and get zero gradients, as does the weight of an empty group. Each element is
    added up by one thread block, in order. Pass `weight.mT` for weights stored as `nn.Linear` stores them.
    """
    expect("input", input, FLOATS, rows=None, inner=None)
    expect("weight", weight, FLOATS, input, groups=None, inner=input.size(1), columns=None)
    expect("offsets", offsets, INDEX_TYPES, input, groups=weight.size(0))
    input, weight = autocast(input), autocast(weight)
    if input.dtype != weight.dtype:
        raise TypeError(f"input is {input.dtype} and weight is {weight.dtype}; convert one to the other's dtype")
    return cast(Tensor, _product(input, weight, offsets))
