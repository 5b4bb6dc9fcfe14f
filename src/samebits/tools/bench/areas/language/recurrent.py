"""A layer's recurrence in Qwen3-Next and in Mamba-2. Outside the mode a row runs the chunked form in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from samebits import ops
from samebits.ops.sequence.reference.recurrent import Operands, Options, chunked
from samebits.runtime import level
from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of

_TIME = 4096


def delta_inputs(draw: Inputs, batch: int = 4, time: int = _TIME) -> list[Tensor]:
    """q, k, v, g and beta."""
    normal = partial(draw.normal, batch, draw.scaled(time), dtype=torch.bfloat16)
    return [normal(16, 128), normal(16, 128), normal(32, 128), -normal(32).float().abs() / 8, normal(32).sigmoid()]


def mamba_inputs(draw: Inputs, batch: int = 1, time: int = _TIME) -> list[Tensor]:
    """x, dt, A, B, C, D and dt_bias."""
    normal = partial(draw.normal, batch, draw.scaled(time), dtype=torch.bfloat16)
    D, bias = draw.normal(2, 64, dtype=torch.bfloat16)
    A = -torch.arange(1.0, 65, device=draw.device)
    return [normal(64, 64), normal(64), A, normal(1, 128), normal(1, 128), D.clone(), bias - 4]


def delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    return ops.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, cu_seqlens=cu_seqlens)[0]


def mamba(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
    return ops.mamba2_scan(x, dt, A, B, C, D=D, dt_bias=bias, dt_softplus=True)[0]


def _plain_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return chunked(Operands(q, k, v, g, beta, None, None, None, None), Options(k.size(3) ** -0.5, normalize=True))[0]


def _plain_mamba(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
    return chunked(Operands(C, B, x, dt, None, A, D, bias, None), Options(softplus=True))[0]


def _either(ours: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor], like: Tensor) -> Case:
    upstream, leaves = torch.randn_like(like), [x.requires_grad_() for x in inputs]

    def call() -> tuple[Tensor, ...]:
        return torch.autograd.grad((ours if level.current else plain)(*leaves), leaves, upstream)

    return Case(call, 2 * bytes_of(*inputs, upstream))


def _delta(draw: Inputs) -> Case:
    inputs = delta_inputs(draw)
    return _either(delta, _plain_delta, inputs, inputs[2])


def _packed_delta(draw: Inputs) -> Case:
    """16 sequences that end within a chunk. Plain torch takes them as a batch."""
    inputs = delta_inputs(draw, 16, 1000)
    v = inputs[2]
    bounds = torch.arange(len(v) + 1, device=v.device) * v.size(1)

    def packed(*batches: Tensor) -> Tensor:
        q, k, v_row, g, beta = (x.flatten(0, 1).unsqueeze(0) for x in batches)
        return delta(q, k, v_row, g, beta, bounds).view_as(v)

    return _either(packed, _plain_delta, inputs, v)


def _mamba(draw: Inputs) -> Case:
    inputs = mamba_inputs(draw)
    return _either(mamba, _plain_mamba, inputs, inputs[0])


WORKLOADS: dict[str, Builder] = {
    "gated_delta_rule 4x4096 bwd bf16": _delta,
    "gated_delta_rule packed bwd bf16": _packed_delta,
    "mamba2_scan 1x4096 bwd bf16": _mamba,
}
