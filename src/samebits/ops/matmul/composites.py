"""Composite ops that choose their products, or the order of them, by sizes, strides or `requires_grad`."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from samebits.ops._core.refusing import in_forward
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.results import deliver
from samebits.ops.matmul import ops
from samebits.runtime import usage
from samebits.runtime.plans import launcher
from samebits.runtime.plans.functions import functions
from samebits.runtime.plans.sizes import Unplannable

_BOTH: dict[str, Any] = {"across": "batches", "composite": True, "name": "matmul", "devices": ("CUDA", "CPU")}


def _planned_mm(a: Tensor, b: Tensor) -> Tensor:
    """`mm` in a dry run, so that a plan can serve a whole composite."""
    if torch.is_autocast_enabled(a.device.type) or not launcher.may_inline("aten::mm", a.device.type.upper()):
        raise Unplannable("more than our mm, such as autocast or the precision audit")
    if not (in_forward() and (served := ops.mm(a, b))):
        raise Unplannable("PyTorch's mm")
    usage.count("mm", str(served[1]))
    return cast(Tensor, served[0])


functions[Tensor.mm] = _planned_mm


def _are_dense(*tensors: Tensor) -> bool:
    return all(x.layout == torch.strided and not x.is_nested for x in tensors)


def may_be_routed(a: Tensor, b: Tensor, **_: Tensor) -> bool:
    """Whether PyTorch's choice between `mm` and `bmm`, whose bits differ, may not follow from the ranks."""
    if a.dim() > 2 >= b.dim():
        return _are_dense(a, b) and any(a.stride(i) != a.stride(i + 1) * a.size(i + 1) for i in range(a.dim() - 2))
    return (a.dim() <= 2 < b.dim() or (a.dim() == b.dim() == 3 and a.size(0) != b.size(0))) and _are_dense(a, b)


@implements("matmul", only_if=may_be_routed, **_BOTH)
@implements("matmul.out", only_if=may_be_routed, **_BOTH)
def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Served:
    """`bmm` if both factors have a batch, and else `mm`."""
    if not (a.dim() and b.dim() and a.size(-1) == b.size(-min(b.dim(), 2))):
        return None
    if b.dim() <= 2:
        result = _folded(a, b)
    elif a.dim() <= 2:
        result = _folded(b.mT, a) if a.dim() == 1 else _folded(b.mT, a.T).mT.contiguous()
    elif a.size(0) == 1:
        result = torch.bmm(a.expand(b.size(0), -1, -1), b)
    elif b.size(0) == 1:
        result = torch.bmm(a, b.expand(a.size(0), -1, -1))
    else:
        return None
    return deliver("matmul", result, out), "by rank"


def _folded(a: Tensor, b: Tensor) -> Tensor:
    rows = a.flatten(0, -2)
    # As in PyTorch, the result is no view to autograd.
    result: Tensor = torch.ops.aten._unsafe_view(
        rows.mm(b) if b.dim() == 2 else rows.mv(b), (*a.shape[:-1], *b.shape[1:])
    )
    return result


@implements("einsum", **_BOTH)
def einsum(equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Served:
    """PyTorch's is made of `bmm`. Here two factors that share no batch use `mm`, and several go from left to right."""
    if len(operands) == 2 and _are_dense(*operands) and operands[0].dtype == operands[1].dtype:
        if orders := _as_matrices(equation, operands[0].dim(), operands[1].dim()):
            return _contracted(operands, *orders)
    elif path is not None:
        return torch.ops.aten.einsum(equation, operands), "in order"
    return None


_Order = tuple[int, ...]


@lru_cache(1024)
def _as_matrices(equation: str, *ranks: int) -> tuple[int, _Order, _Order, int, _Order] | None:
    """For an equation that is one `mm`: which operand goes first, the order of its dimensions and of the other's, the
    number that are summed, and the order that turns the product into the result.
    """
    given, arrow, result = equation.replace(" ", "").replace("...", "*").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or given.count("*") > 1 or not all(x in ",*" or (x.isascii() and x.isalpha()) for x in given):
        return None
    if not (arrow or "*" in result):
        result = "*" * given.count("*") + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    # The dimensions of an ellipsis get labels that no equation can use.
    extra = "".join(
        chr(256 + i) for x, rank in zip(terms, ranks, strict=True) if "*" in x for i in range(rank - len(x) + 1)
    )
    *terms, result = (x.replace("*", extra) for x in (*terms, result))
    if [*map(len, terms)] != [*ranks] or any(len(set(x)) < len(x) for x in (*terms, result)):
        return None
    summed = sorted(set(terms[0]) & set(terms[1]))
    if not summed or set(result) != set(terms[0]) ^ set(terms[1]):
        return None
    kept = [[x for x in result if x in term] for term in terms]
    first = int(all(kept) and [*result] == kept[1] + kept[0])
    left, right, made = kept[first] + summed, summed + kept[1 - first], kept[first] + kept[1 - first]
    orders = (*map(terms[first].index, left),), (*map(terms[1 - first].index, right),)
    return first, *orders, len(summed), (*map(made.index, result),)


def _contracted(
    operands: Sequence[Tensor], first: int, left: _Order, right: _Order, summed: int, back: _Order
) -> Served:
    a, b = operands[first].permute(left), operands[1 - first].permute(right)
    if a.shape[-summed:] != b.shape[:summed]:
        return None
    rows, columns, inner = a.shape[:-summed], b.shape[summed:], prod(b.shape[:summed])
    result = a.reshape(prod(rows), inner).mm(b.reshape(inner, prod(columns)))
    return result.view((*rows, *columns)).permute(back), "by rank"


def _gives_one_number(a: Tensor, b: Tensor, of_a: Sequence[int], of_b: Sequence[int], **_: Tensor) -> bool:
    sides = (a, of_a), (b, of_b)
    return all(size == 1 or at in dims or at - x.dim() in dims for x, dims in sides for at, size in enumerate(x.shape))


@implements("tensordot", only_if=_gives_one_number, **_BOTH)
@implements("tensordot.out", only_if=_gives_one_number, **_BOTH)
def tensordot(a: Tensor, b: Tensor, of_a: Sequence[int], of_b: Sequence[int], *, out: Tensor | None = None) -> Served:
    """For one number PyTorch may multiply and call `sum`. For two it calls `mm`."""
    if not (of_b and _are_dense(a, b) and all(-b.dim() <= at < b.dim() for at in of_b)):
        return None
    twice = torch.tensordot(a, b.unsqueeze(-1).expand(*b.shape, 2), ([*of_a], [at % b.dim() for at in of_b]))
    return deliver("tensordot", twice[..., 0].clone(memory_format=torch.contiguous_format), out), "by rank"


@implements("linalg_vecdot", **_BOTH)
@implements("linalg_vecdot.out", **_BOTH)
def vecdot(a: Tensor, b: Tensor, *, dim: int = -1, out: Tensor | None = None) -> Served:
    """PyTorch calls `dot` for two vectors, and `sum` for a batch of them."""
    if not (a.dim() == b.dim() == 1 and a.shape == b.shape and a.dtype == b.dtype and a.is_floating_point()):
        return None
    return deliver("vecdot", (a * b).sum(dim), out), "by rank"


@implements("linalg_multi_dot", given={"least_rank": 1}, **_BOTH)
@implements("linalg_multi_dot.out", given={"least_rank": 1}, **_BOTH)
@implements("chain_matmul", **_BOTH)
@implements("chain_matmul.out", **_BOTH)
def multi_dot(factors: Sequence[Tensor], *, out: Tensor | None = None, least_rank: int = 2) -> Served:
    """From left to right. PyTorch takes the cheapest order for the sizes."""
    if len(factors) < 3 or any(x.dim() != 2 for x in factors[1:-1]):
        return None
    if not (least_rank <= factors[0].dim() <= 2 and least_rank <= factors[-1].dim() <= 2):
        return None
    return deliver("multi_dot", reduce(torch.matmul, factors), out), "in order"
