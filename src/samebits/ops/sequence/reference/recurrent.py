"""The gated delta rule and Mamba-2's scan as one chunked recurrence. The kernels match its values, not its bits.

In a chunk that starts from the state S, with G the running sum of log decays and Γ[i, j] = exp(G[i] - G[j]) for j <= i:

    U  = β V                                      Mamba-2, where β is the time step
    U  = T β (V - exp(G) K S)                     the delta rule, with T = inverse(I + below_diagonal(β Γ ∘ K Kᵀ))
    O  = scale (exp(G) Q S + (Γ ∘ Q Kᵀ) U) + D V
    S' = exp(G[-1]) S + Kᵀ exp(G[-1] - G) U

No exponent is positive where the log decays are not, so nothing overflows however strong they are.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.order import accumulator
from samebits.ops.sequence.reference.stepwise import bounds_of
from samebits.runtime.graphs import recording_gradients

CHUNK = 64
NORM_EPSILON = 1e-6
# The kernels hold whole rows of a state in registers, and leave wider keys to this module.
WIDEST_KEY = 256

# Its exponential is 0 even in float64. Raising lower log decays to it keeps -inf out of the differences.
_LEAST_LOG_DECAY = -750.0


class Operands(NamedTuple):
    """The delta rule has `beta`. Mamba-2 has `A`, with C, B, x and dt for `q`, `k`, `v` and `gate`."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta: Tensor | None
    A: Tensor | None
    D: Tensor | None
    bias: Tensor | None
    initial: Tensor | None


class Options(NamedTuple):
    scale: float = 1.0
    normalize: bool = False
    softplus: bool = False
    low: float = 0.0
    high: float = float("inf")


def state_shape(x: Operands, cu_seqlens: Tensor | None) -> tuple[int, int, int, int]:
    sequences = x.v.size(0) if cu_seqlens is None else cu_seqlens.size(0) - 1
    keys, values = x.k.size(3), x.v.size(3)
    return (sequences, x.v.size(2), keys, values) if x.A is None else (sequences, x.v.size(2), values, keys)


def _in_chunks(x: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """[batch, time, groups, width] as [batch, heads, chunks, CHUNK, width]. Tokens of zeros leave a state alone."""
    x = functional.pad(x.to(dtype), (0, 0, 0, 0, 0, -x.size(1) % CHUNK)).transpose(1, 2)
    x = x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1, -1).flatten(1, 2)
    return x.contiguous().view(x.size(0), heads, -1, CHUNK, x.size(3))


def gates(x: Operands, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The log decay, and the weight of what each token writes."""
    gate = x.gate.to(dtype).contiguous()
    if x.A is None:
        assert x.beta is not None
        return gate, x.beta
    step = gate if x.bias is None else gate + x.bias.to(dtype)
    step = (functional.softplus(step) if options.softplus else step).clamp(options.low, options.high)
    return step * x.A.to(dtype), step


def normalized(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def chunked(x: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output and final state of a batch of sequences, of one token or more. Autograd can follow it."""
    dtype, delta, (_, time, heads, _) = accumulator(x.v.dtype), x.A is None, x.v.shape
    q, k, v = (_in_chunks(part, heads, dtype) for part in x[:3])
    g, beta = (_in_chunks(part.unsqueeze(3), heads, dtype) for part in gates(x, options, dtype))
    if options.normalize:
        q, k = normalized(q), normalized(k)

    # In float64, so that a weak decay is not lost beside a strong one.
    total = g.clamp(min=_LEAST_LOG_DECAY).double().cumsum(3)
    between = (total - total.mT).to(dtype).tril().exp().tril()
    since_start, until_end = total.to(dtype).exp(), (total[..., -1:, :] - total).to(dtype).exp()
    written = beta * v
    if delta:
        system, sides = (beta * between * (k @ k.mT)).tril(-1), torch.cat([written, beta * since_start * k], 4)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        written, erasers = solved[..., : v.size(4)], solved[..., v.size(4) :].unbind(2)

    if x.initial is None:
        state = v.new_zeros(v.size(0), heads, k.size(4), v.size(4))
    else:
        state = (x.initial if delta else x.initial.mT).to(dtype).contiguous()
    states, updates = [], []
    steps = zip(written.unbind(2), (until_end * k).unbind(2), since_start[..., -1:, :].unbind(2), strict=True)
    for chunk, (update, keys, decay) in enumerate(steps):
        states.append(state)
        updates.append(update - erasers[chunk] @ state if delta else update)
        state = decay * state + keys.mT @ updates[-1]

    out = (since_start * q) @ torch.stack(states, 2) + (between * (q @ k.mT)) @ torch.stack(updates, 2)
    out = out * options.scale
    if x.D is not None:
        out = out + x.D.to(dtype).view(-1, 1, 1, 1) * v
    return out.flatten(2, 3)[:, :, :time].transpose(1, 2).to(x.v.dtype), state if delta else state.mT


def _each_alone(x: Operands, cu_seqlens: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """One sequence at a time, because torch's vectorised functions round by where an element lies in its tensor."""
    bounds, dtype = bounds_of(cu_seqlens, x.v.size(0), x.v.size(0) * x.v.size(1)), accumulator(x.v.dtype)
    lengths = [end - start for start, end in pairwise(bounds)]
    pieces = {
        name: part.flatten(0, 1).unsqueeze(0).split(lengths, 1)
        for name, part in zip(x._fields[:5], x[:5], strict=True)
        if part is not None
    }
    initial = x.v.new_zeros(state_shape(x, cu_seqlens), dtype=dtype) if x.initial is None else x.initial.to(dtype)
    results = []
    with torch.autocast(x.v.device.type, enabled=False):
        for at, state in enumerate(initial.split(1)):
            alone = x._replace(initial=state, **{name: parts[at] for name, parts in pieces.items()})
            results.append(chunked(alone, options) if lengths[at] else (alone.v, state))
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs, 1).contiguous().view(x.v.shape), torch.cat(finals).contiguous()


def workspace(x: Operands, cu_seqlens: Tensor | None, options: Options) -> list[Tensor]:
    """What `forward` keeps for `backward`: nothing, since that runs it again."""
    return []


def forward(x: Operands, cu_seqlens: Tensor | None, options: Options) -> list[Tensor]:
    """The output and the final state."""
    if not x.v.size(0):
        return [x.v.clone(), x.v.new_empty(state_shape(x, None), dtype=accumulator(x.v.dtype))]
    return list(_each_alone(x, cu_seqlens, options))


def backward(
    x: Operands, cu_seqlens: Tensor | None, options: Options, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
) -> list[Tensor]:
    """The gradient of each operand that is not None."""
    return gradients(x, cu_seqlens, options, d_out, d_final, create_graph=False)


def gradients(
    x: Operands, cu_seqlens: Tensor | None, options: Options, d_out: Tensor, d_final: Tensor | None, create_graph: bool
) -> list[Tensor]:
    # Views, since one operand may be another, or be made from it.
    given = {
        name: part.view_as(part) if create_graph and part.requires_grad else part.detach().requires_grad_()
        for name, part in x._asdict().items()
        if part is not None
    }
    if not x.v.numel():
        grads = {name: part.new_zeros(part.shape) for name, part in given.items()}
        if x.initial is not None and d_final is not None:
            grads["initial"].copy_(d_final)
        return list(grads.values())
    with recording_gradients(), torch.autocast(x.v.device.type, enabled=False):
        out, final = _each_alone(x._replace(**given), cu_seqlens, options)
        upstream = d_out, torch.zeros_like(final) if d_final is None else d_final
        found = torch.autograd.grad((out, final), list(given.values()), upstream, create_graph=create_graph)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]
