"""flex_attention's gradients for the tensors that `score_mod` captures, which its own kernel adds with atomics.

The scores' gradient is computed again, a block of queries at a time, and each block's terms go to an ordered scatter.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.reference.order import accumulator
from samebits.runtime import scalar_functions, usage

# Both fix the order of additions.
_SCORES_IN_BLOCK = 1 << 24
_FEWEST_QUERIES = 64


@torch.library.custom_op("samebits::flex_captured_backward", mutates_args=())
def flex_captured_backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor,
    grad_out: Tensor | None, grad_logsumexp: Tensor | None, scale: float,
    block_lists: list[Tensor], block_size: list[int],
    score_mod: str, mask_mod: str, terms: str, tensors: list[Tensor], numbers: list[int], learned: list[int],
) -> list[Tensor]:  # fmt: skip
    """The gradients of the `tensors` at the places `learned`. The logsumexp has base 2, as in PyTorch's kernels.

    `block_lists` has the counts and the indices of a BlockMask's partial blocks, and then of its full ones, if any. The
    functions are texts of `scalar_functions` that capture `tensors` and `numbers`. For each learned tensor, `terms`
    gives what one score adds to its gradient, followed by the indices of that element.
    """
    usage.count("flex_attention_captured_backward", "blocks")
    dtype, (batch, heads, queries, _), keys = accumulator(query.dtype), query.shape, key.size(2)
    grads = [torch.zeros(tensors[place].shape, dtype=dtype, device=query.device) for place in learned]
    captured = (*tensors, *numbers)
    columns = torch.arange(keys, device=query.device) // block_size[1]
    pairs = zip(block_lists[::2], block_lists[1::2], strict=True)
    listed = [_listed(counts, indices, -(-keys // block_size[1])) for counts, indices in pairs]
    b, h, m, n = (torch.arange(size, dtype=torch.int32, device=query.device) for size in (batch, heads, queries, keys))

    with torch.autocast(query.device.type, enabled=False):
        for samples, spans in _blocks(batch, queries, heads * keys):
            k, v = (x[samples if x.size(0) > 1 else slice(None)].to(dtype) for x in (key, value))
            for span in spans:
                block, at = (samples, slice(None), span), (b[samples], h, m[span], n)
                partial, *full = (_spread(each, *at[:3], block_size[0], columns) for each in listed)
                kept = partial & _for_all(mask_mod, at, captured)()[0]
                kept = kept | full[0] if full else kept

                scores = _product(query[block].to(dtype), k).mul_(scale)
                (modified,) = _for_all(score_mod, at, captured)(scores)
                total = logsumexp[block].unsqueeze(3) * math.log(2)
                probabilities = (modified - total.masked_fill_(total == -math.inf, 0)).exp_()
                del modified
                grad = probabilities.new_zeros(())
                if grad_out is not None:
                    upstream = grad_out[block].to(dtype)
                    grad = _product(upstream, v).sub_((upstream * out[block]).sum(3, keepdim=True))
                if grad_logsumexp is not None:
                    grad = grad + grad_logsumexp[block].unsqueeze(3) / math.log(2)
                grad = probabilities.mul_(grad)

                results = _for_all(terms, at, captured)(scores, grad)
                for into, (added, *indices) in zip(grads, results, strict=True):
                    _add(into, indices, added.to(dtype).where(kept, 0))
                del scores, probabilities, grad, results
    return [grad.to(tensors[place].dtype) for grad, place in zip(grads, learned, strict=True)]


@flex_captured_backward.register_fake
def _(*args: Any) -> list[Tensor]:
    *_, tensors, _, learned = args
    return [tensors[place].new_empty(tensors[place].shape) for place in learned]


def _blocks(batch: int, queries: int, scores_of_query: int) -> Iterator[tuple[slice, list[slice]]]:
    """Slices of the batch, each with its slices of the queries. Samples stay together, since most share their terms."""
    if not batch * queries * scores_of_query:
        return
    length = min(max(_SCORES_IN_BLOCK // (batch * scores_of_query), _FEWEST_QUERIES), queries)
    samples = max(_SCORES_IN_BLOCK // (length * scores_of_query), 1)
    for first in range(0, batch, samples):
        yield slice(first, first + samples), [slice(top, top + length) for top in range(0, queries, length)]


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each block, whether its row lists it."""
    used = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    places = indices.long().where(used, columns).clamp_(max=columns)
    return used.new_zeros(*counts.shape, columns + 1).scatter_(-1, places, True)


def _spread(listed: Tensor, b: Tensor, h: Tensor, m: Tensor, block_height: int, columns: Tensor) -> Tensor:
    """From blocks to scores."""
    for dim, index in enumerate((b, h)):
        if listed.size(dim) > 1:
            listed = listed.index_select(dim, index % listed.size(dim))
    return listed.index_select(2, m // block_height).index_select(3, columns)


def _product(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared.mT`, where neighbouring heads may share one of `shared`."""
    batch, heads, length, width = rows.shape
    return (rows.reshape(batch, shared.size(1), -1, width) @ shared.mT).view(batch, heads, length, -1)


def _for_all(text: str, at: tuple[Tensor, ...], captured: tuple[Any, ...]) -> Callable[..., Any]:
    """The function for a whole block. It takes a block of each of its values, which come before the four indices."""
    scalar = scalar_functions.from_text(text)

    def call(*blocks: Tensor) -> Any:
        def function(*args: Tensor) -> Any:
            # The traced order is score, the indices, and the score's gradient.
            return scalar(*args[4:5], *args[:4], *args[5:], *captured)

        for dim in reversed(range(4)):
            function = torch.vmap(function, (*(0 if each == dim else None for each in range(4)), *[0] * len(blocks)))
        return function(*at, *blocks)

    return call


def _add(grad: Tensor, indices: list[Tensor], terms: Tensor) -> None:
    # `vmap` expands an index along the dimensions that it doesn't depend on. There a plain sum will do.
    shared = [dim for dim in range(4) if all(not index.stride(dim) for index in indices)]
    terms = terms.sum(shared, keepdim=True) if shared else terms
    flat = terms.new_zeros((), dtype=torch.int64)
    for index, size in zip(indices, grad.shape, strict=True):
        flat = flat * size + index[tuple(slice(None if step else 1) for step in index.stride())] % size
    scatter_into(grad.view(1, -1, 1), flat.expand(terms.shape).reshape(1, -1, 1), terms.reshape(1, -1, 1), Rule("sum"))
