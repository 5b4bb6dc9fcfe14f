"""Restates PyTorch's scatter ops in the one form that `paths` serves.

Each function takes an op's ATen arguments, which nothing has validated. It returns None for any call that it is not
sure PyTorch accepts, so that the caller can let PyTorch raise its own error. Only views and other differentiable ops
are used.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import COMPLEX, FLOATS, INDEX_TYPES, INTEGERS
from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.reference.order import Reduce
from samebits.ops._core.reference.terms import in_range
from samebits.runtime.dispatch import shares_storage

_DTYPES = {
    "sum": {*FLOATS, *INTEGERS, *COMPLEX, torch.bool},
    "prod": {*FLOATS, *INTEGERS, torch.complex64, torch.complex128, torch.bool},
    "mean": {*FLOATS, *INTEGERS, *COMPLEX},
    "amax": {*FLOATS, *INTEGERS, torch.bool},
    "amin": {*FLOATS, *INTEGERS, torch.bool},
}
_SUM, _LAST = Rule("sum"), Rule("last")


class Scatter(NamedTuple):
    """`region(target).reshape(shape)[o, index[o, e, w], w]` receives `src[o, e, w]`."""

    shape: tuple[int, int, int]
    index: Tensor  # type: ignore[assignment]
    src: Tensor
    rule: Rule
    region: Callable[[Tensor], Tensor] | None = None  # a view

    def update(self, target: Tensor) -> str:
        """Apply this to `target` in place, and return the mechanism's name."""
        region = target if self.region is None else self.region(target)
        flat = region.reshape(self.shape)
        index = self.index.clone() if shares_storage(self.index, target) else self.index
        src = self.src.clone() if shares_storage(self.src, target) else self.src
        mechanism = scatter_into(flat, index, src, self.rule)
        if not shares_storage(flat, region):
            region.copy_(flat.view(region.shape))
        return mechanism


def _agree(target: Tensor, src: Tensor, reduce: str) -> bool:
    return (
        isinstance(src, Tensor)
        and src.dtype == target.dtype
        and src.device == target.device
        and src.layout == target.layout == torch.strided
        and (reduce == "last" or target.dtype in _DTYPES[reduce])
    )


def _rule(reduce: str, include_self: bool) -> Rule:
    return Rule(cast(Reduce, reduce), "include" if include_self else "exclude")


def _along(target: Tensor, dim: int, index: Tensor, source: Tensor, rule: Rule) -> Scatter | None:
    shape = target.shape or (1,)
    rank = len(shape)
    if not (_agree(target, source, rule.reduce) and -rank <= dim < rank and source.dim() == target.dim()):
        return None
    if index.dim() > 1 or index.dtype not in INDEX_TYPES or index.device != target.device:
        return None
    dim %= rank
    before, after, terms = shape[:dim], shape[dim + 1 :], index.numel()
    if (source.shape or (1,)) != (*before, terms, *after):
        return None
    outer, width = prod(before), prod(after)
    return Scatter((outer, shape[dim], width), index.view(1, terms, 1), source.reshape(outer, terms, width), rule)


def index_add(target: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Scatter | None:
    if alpha == 1:
        return _along(target, dim, index, source, _SUM)
    if isinstance(alpha, complex) and not target.is_complex():
        return None
    return _along(target, dim, index, source, Rule("sum", alpha=alpha))


def index_reduce(
    target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Scatter | None:
    if reduce not in _DTYPES or reduce == "sum":
        return None
    return _along(target, dim, index, source, _rule(reduce, include_self))


def index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Scatter | None:
    return _along(target, dim, index, source, _LAST) if index.dtype == torch.int64 else None


def _elementwise(target: Tensor, dim: int, index: Tensor, src: Tensor, rule: Rule) -> Scatter | None:
    if not _agree(target, src, rule.reduce) or index.dtype not in INDEX_TYPES or index.device != target.device:
        return None
    shape, used, offered = target.shape or (1,), index.shape or (1,), src.shape or (1,)
    rank = len(shape)
    if not (len(used) == len(offered) == rank and -rank <= dim < rank and index.numel()):
        return None
    dim %= rank
    if any(used[d] > offered[d] or (d != dim and used[d] > shape[d]) for d in range(rank)):
        return None
    reach = (*used[:dim], shape[dim], *used[dim + 1 :])
    outer, terms, width = prod(used[:dim]), used[dim], prod(used[dim + 1 :])
    if used != offered:
        src = _corner(src, used)

    # An expanded index is kept as the one copy that it is, so that whole rows move together.
    repeats = [step == 0 or size == 1 for size, step in zip(used, index.stride() or (1,), strict=True)]
    same_outer, same_width = all(repeats[:dim]), all(repeats[dim + 1 :])
    kept = [1 if (same_outer and d < dim) or (same_width and d > dim) else used[d] for d in range(rank)]
    index = _corner(index, kept).reshape(1 if same_outer else outer, terms, 1 if same_width else width)
    region = None if reach == shape else lambda tensor: _corner(tensor, reach)
    return Scatter((outer, shape[dim], width), index, src.reshape(outer, terms, width), rule, region)


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(tensor.shape):
        if shape[dim] != size:
            tensor = tensor.narrow(dim, 0, shape[dim])
    return tensor


def scatter(target: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str | None = None) -> Scatter | None:
    rule = {None: _LAST, "add": _SUM, "multiply": Rule("prod")}.get(reduce)
    return None if rule is None else _elementwise(target, dim, index, src, rule)


def scatter_add(target: Tensor, dim: int, index: Tensor, src: Tensor) -> Scatter | None:
    return _elementwise(target, dim, index, src, _SUM)


def scatter_reduce(
    target: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Scatter | None:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return _elementwise(target, dim, index, src, _rule(reduce, include_self)) if reduce in _DTYPES else None


def put(target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Scatter | None:
    rule, terms = Rule("sum" if accumulate else "last", wrap=True), index.numel()
    if not _agree(target, source, rule.reduce) or source.numel() != terms:
        return None
    if index.dtype != torch.int64 or index.device != target.device:
        return None
    return Scatter((1, target.numel(), 1), index.reshape(1, terms, 1), source.reshape(1, terms, 1), rule)


def index_put(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False,
    *, in_kernel: bool = False,
) -> Scatter | None:  # fmt: skip
    """`in_kernel` says that no tracer is watching, so that one launch can stand for a dozen torch ops."""
    reduce: Reduce = "sum" if accumulate else "last"
    # Whole rows are the common case.
    rows = indices[0] if in_kernel and len(indices) == 1 and target.dim() and target.numel() else None
    if rows is not None and rows.dim() == 1 and (found := _along(target, 0, rows, values, Rule(reduce, wrap=True))):
        return found
    if isinstance(values, Tensor) and values.dim() == 0 and values.is_cpu and not target.is_cpu:
        # A fill, unlike a copy from the host, neither waits for the GPU nor breaks graph capture.
        plain = not values.requires_grad and values.dtype == target.dtype
        values = target.new_full((), values.item()) if plain else values.to(target.device)
    by_dim = _integer_indices(target, indices) if _agree(target, values, reduce) else None
    if not by_dim:
        return None
    dims, shape = list(by_dim), target.shape
    picked = _broadcast([index.shape for index in by_dim.values()])
    if picked is None:
        return None

    # As in NumPy, the indexed dimensions stay in place if they are neighbours, and else move to the front.
    apart = dims[-1] - dims[0] >= len(dims)
    rest = [d for d in range(target.dim()) if d not in by_dim]
    before = () if apart else shape[: dims[0]]
    after = [shape[d] for d in rest] if apart else shape[dims[-1] + 1 :]
    full = (*before, *picked, *after)
    if _broadcast([values.shape, full]) != full:
        return None
    outer, terms, width, size = prod(before), prod(picked), prod(after), prod([shape[d] for d in dims])
    if terms and not target.numel():
        return None
    if len(dims) == 1:
        index = by_dim[dims[0]]
    elif in_kernel and backend.has_kernels(target):
        from samebits.ops._core.kernels.terms import join_indices

        index = join_indices([*by_dim.values()], [shape[d] for d in dims], picked)
    else:
        index = _flatten(by_dim, shape, size)
    given = [index for index in indices if index is not None]
    rule = Rule(reduce, wrap=True, unique=len(given) == 1 and given[0].dtype not in INDEX_TYPES)
    region = (lambda tensor: tensor.permute(*dims, *rest)) if apart else None
    src = values.expand(full).reshape(outer, terms, width)
    return Scatter((outer, size, width), index.reshape(1, terms, 1), src, rule, region)


def _integer_indices(target: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor] | None:
    """The index of each indexed dimension. A mask becomes its positions, at the cost of a sync, as in PyTorch."""
    by_dim, dim = {}, 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.device != target.device and not index.is_cpu:
            return None
        elif index.dtype in INDEX_TYPES:
            by_dim[dim] = index.to(target.device)
            dim += 1
        elif index.dtype == torch.bool and index.dim() and index.shape == target.shape[dim : dim + index.dim()]:
            by_dim.update(enumerate(index.nonzero().to(target.device).unbind(1), dim))
            dim += index.dim()
        else:
            return None
    return by_dim if dim <= target.dim() else None


def _broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for d in range(-len(shape), 0):
            if result[d] == 1:
                result[d] = shape[d]
            elif shape[d] != 1 and shape[d] != result[d]:
                return None
    return tuple(result)


def _flatten(by_dim: dict[int, Tensor], shape: Sequence[int], size: int) -> Tensor:
    """One index for several dimensions. It is out of range wherever any of them is."""
    flat, valid = None, None
    for dim, index in by_dim.items():
        if index.is_cpu and not torch.compiler.is_compiling():
            in_range(index, shape[dim], wrap=True)  # names the user's value, which the flat index hides
        index = index.long()
        inside = (index >= -shape[dim]) & (index < shape[dim])
        index = index.remainder(max(shape[dim], 1))
        flat = index if flat is None else flat * shape[dim] + index
        valid = inside if valid is None else valid & inside
    assert flat is not None and valid is not None
    return flat.masked_fill(~valid, size)
