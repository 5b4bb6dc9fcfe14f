"""The recurrences one token at a time, so that no bit depends on where a sequence is cut, or on zeros before it.

    S = decay * S
    u = weight * (v - k · S)      the delta rule; Mamba-2 leaves out k · S
    S = S + outer(k, u)           fused
    out = scale * (q · S) + D * v

A product with S deals the keys in turn to CHAINS chains of multiply-adds, which are then added in pairs.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import add_pairs

CHAINS = 16


class Tokens(NamedTuple):
    """All contiguous, and all but `v` in the state's type."""

    q: Tensor  # [tokens, groups, keys]
    k: Tensor
    v: Tensor  # [tokens, heads, values]
    decay: Tensor  # [tokens, heads]
    weight: Tensor
    D: Tensor | None  # [heads]


def advance(
    out: Tensor, final: Tensor, initial: Tensor | None, x: Tokens, cu_seqlens: Tensor | None, scale: float, delta: bool
) -> None:
    """States are [sequences, heads, keys, values], with the same strides. Without `cu_seqlens`, lengths are equal."""
    heads, more = x.v.size(1), -x.k.size(2) % CHAINS
    q, k = (functional.pad(each, (0, more)).repeat_interleave(heads // each.size(1), 1)[..., None] for each in x[:2])
    for sequence, (start, end) in enumerate(pairwise(bounds_of(cu_seqlens, len(final), len(out)))):
        state = torch.zeros_like(final[0]) if initial is None else initial[sequence]
        state = functional.pad(state, (0, 0, 0, more))
        for t in range(start, end):
            v, state = x.v[t].to(state.dtype), state * x.decay[t, :, None, None]
            written = x.weight[t, :, None] * (v - _product(k[t], state) if delta else v)
            state = multiply_add(k[t], written[:, None], state)
            result = _product(q[t], state) * scale
            out[t] = (result if x.D is None else result + x.D[:, None] * v) + 0.0
        final[sequence] = state[:, : final.size(2)] + 0.0


def bounds_of(cu_seqlens: Tensor | None, sequences: int, tokens: int) -> list[int]:
    if cu_seqlens is None:
        return [row * tokens // sequences for row in range(sequences + 1)]
    bounds: list[int] = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens must go from 0 to the number of tokens, {tokens}, and never fall; got {bounds}")
    return bounds


def _product(keys: Tensor, state: Tensor) -> Tensor:
    chains = torch.zeros_like(state[:, :CHAINS])
    for left, right in zip(keys.split(CHAINS, 1), state.split(CHAINS, 1), strict=True):
        chains = multiply_add(left, right, chains)
    return add_pairs(chains)
