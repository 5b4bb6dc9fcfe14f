"""The differentiable scatter and gather from which the ops by name are made. Each is the other's backward."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.types import Number

from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.reference.order import Old, Reduce, Segments
from samebits.ops.indexing.lowering import Scatter
from samebits.runtime import custom_ops, usage

# The offsets and order of a plan.
Sorted = tuple[Tensor, Tensor] | tuple[None, None]


@torch.library.custom_op("samebits::scatter", mutates_args=())
def _scatter_op(
    base: Tensor, index: Tensor, src: Tensor, offsets: Tensor | None, order: Tensor | None,
    name: str, reduce: str, old: str, wrap: bool, alpha: Number,
) -> Tensor:  # fmt: skip
    rule = Rule(cast(Reduce, reduce), cast(Old, old), wrap, alpha)
    out = base.clone(memory_format=torch.contiguous_format)
    segments = None if offsets is None else Segments(offsets, index.size(1), order)
    usage.count(name, scatter_into(out, index, src, rule, segments))
    return out


@_scatter_op.register_fake
def _(base: Tensor, *_: Any) -> Tensor:
    return base.new_empty(base.shape)


def scattered(name: str, target: Tensor, problem: Scatter, plan: Sorted = (None, None)) -> Tensor:
    """A copy of `target` with the scatter applied."""
    shape, index, src, rule, select = problem
    region = target if select is None else select(target)
    result: Tensor = _scatter(
        region.reshape(shape), index, src, *plan, name, rule.reduce, rule.old, rule.wrap, rule.alpha
    )
    if select is None:
        return result.view(target.shape)
    whole = target.clone()
    select(whole).copy_(result.view(region.shape))
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, offsets: Tensor | None, order: Tensor | None) -> Tensor:
        ctx.save_for_backward(index, offsets, order)
        ctx.shape = x.shape
        if index.size(0) == index.size(2) == 1:
            return x.index_select(1, index.reshape(-1))
        return x.gather(1, index.expand(x.size(0), index.size(1), x.size(2)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        index, *plan = ctx.saved_tensors
        zeros = grad.new_zeros(()).expand(ctx.shape)
        return _scatter(zeros, index, grad, *plan, "gather_backward", "sum", "include", False, 1), None, None, None


def gathered(x: Tensor, index: Tensor, plan: Sorted = (None, None)) -> Tensor:
    """`x[o, index[o, e, w], w]`, with a repeatable backward."""
    return cast(Tensor, _Gather.apply(x, index, *plan))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    base, index, src, offsets, order, _, ctx.reduce, old, ctx.wrap, ctx.alpha = inputs
    ctx.includes, ctx.terms = old == "include", src.shape
    values = (base, src, output) if ctx.reduce in ("amax", "amin") else (base, src) if ctx.reduce == "prod" else ()
    ctx.save_for_backward(index, offsets, order, *values)


class _Terms:
    """Moves values between a scatter's terms and their destinations."""

    def __init__(self, index: Tensor, plan: Sorted, like: Tensor) -> None:
        self.index, self.plan, self.like = index, plan, like

    def spread(self, x: Tensor) -> Tensor:
        return gathered(x, self.index, self.plan)

    def collect(self, base: Tensor, x: Tensor, reduce: str = "sum") -> Tensor:
        return cast(Tensor, _scatter(base, self.index, x, *self.plan, "scatter_backward", reduce, "include", False, 1))

    def count(self, which: Tensor) -> Tensor:
        return self.collect(torch.zeros_like(self.like, dtype=torch.int64), which.long())


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    index, offsets, order, *values = ctx.saved_tensors
    if ctx.wrap:
        index = torch.where(index < 0, index + grad.size(1), index)
    terms = _Terms(index, (offsets, order), grad)
    if ctx.reduce == "sum" and ctx.includes:
        to_src = terms.spread(grad)
        return grad, None, to_src if ctx.alpha == 1 else to_src * ctx.alpha.conjugate(), *[None] * 7

    arrivals = terms.count(index.new_ones(()).expand(ctx.terms))
    # Where the old value takes part in the result.
    kept = (arrivals == 0) | (ctx.includes and ctx.reduce != "last")
    if ctx.reduce == "prod":
        base, src = values
        of_base, of_src = _other_factors(terms, torch.where(kept, base, 1), src)
        to_base, to_src = grad * of_base.conj(), terms.spread(grad) * of_src.conj()
    elif ctx.reduce in ("amax", "amin"):
        base, src, result = values
        kept, wins = kept & (base == result), src == terms.spread(result)
        to_base = _share(grad, terms.count(wins) + kept)
        to_src = terms.spread(to_base) * wins
        # A NaN result has no winner, and its gradient is NaN, as in PyTorch.
        to_base = to_base.masked_fill(result.isnan(), torch.nan)
        kept = kept | (result.isnan() & ((arrivals == 0) | ctx.includes))
    else:
        to_base = _share(grad, arrivals + kept) if ctx.reduce == "mean" else grad
        to_src = terms.spread(to_base)
    return torch.where(kept, to_base, 0), None, to_src, *[None] * 7


def _share(grad: Tensor, among: Tensor) -> Tensor:
    # A half type cannot hold a large count.
    return (grad.to(torch.promote_types(grad.dtype, torch.float32)) / among).to(grad.dtype)


def _other_factors(terms: _Terms, base: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """For the old value and for each term, the product of the other factors at its destination."""
    base_is_zero, src_is_zero = base == 0, src == 0
    product = terms.collect(base.masked_fill(base_is_zero, 1), src.masked_fill(src_is_zero, 1), "prod")
    zeros = terms.count(src_is_zero) + base_is_zero
    # Zero in value, but it carries the second derivative with respect to a lone other zero.
    zero_sum = terms.collect(base.masked_fill(~base_is_zero, 0), src.masked_fill(~src_is_zero, 0))

    def without(x: Tensor, is_zero: Tensor, product: Tensor, zeros: Tensor, zero_sum: Tensor) -> Tensor:
        others = zeros - is_zero.long()
        factor = torch.where(others == 0, 1, torch.where(others == 1, zero_sum - x.masked_fill(~is_zero, 0), 0))
        return product / x.masked_fill(is_zero, 1) * factor

    totals = (product, zeros, zero_sum)
    return without(base, base_is_zero, *totals), without(src, src_is_zero, *map(terms.spread, totals))


_scatter = custom_ops.served(_scatter_op, _backward, _remember)
