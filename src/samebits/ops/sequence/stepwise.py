"""The recurrences' forward pass across batches, where a chunk's bounds would move with padding and with the cache."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.reference.order import accumulator
from samebits.ops.sequence.reference import stepwise as reference
from samebits.ops.sequence.reference.recurrent import WIDEST_KEY, Operands, Options, gates, normalized, state_shape
from samebits.runtime import custom_ops, usage


def _results(x: Operands, cu_seqlens: Tensor | None) -> list[Tensor]:
    return [x.v.new_empty(x.v.shape), x.v.new_empty(state_shape(x, cu_seqlens), dtype=accumulator(x.v.dtype))]


@torch.library.custom_op("samebits::stepwise_recurrence", mutates_args=())
def _stepwise_op(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None, A: Tensor | None, D: Tensor | None,
    bias: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, softplus: bool, low: float, high: float,
) -> list[Tensor]:  # fmt: skip
    """The output and the final state. The level's own ops make the gates and the norms."""
    x, delta = Operands(q, k, v, gate, beta, A, D, bias, initial), A is None
    out, final = _results(x, cu_seqlens)
    if not final.size(0):
        return [out, final]
    dtype = final.dtype
    log_decay, weight = gates(x, Options(scale, normalize, softplus, low, high), dtype)
    q, k = (normalized(each.to(dtype)) if normalize else each.to(dtype) for each in (q, k))
    q, k, v, decay, weight = (each.flatten(0, 1).contiguous() for each in (q, k, v, log_decay.exp(), weight.to(dtype)))
    tokens = reference.Tokens(q, k, v, decay, weight, None if D is None else D.to(dtype).contiguous())
    if initial is not None:
        initial = initial.to(dtype).contiguous()
        initial = initial if delta else initial.mT
    fits = k.size(2) <= WIDEST_KEY and (v.is_cpu or dtype == torch.float32)
    backend.pick(reference.advance, v, fits)(
        out.flatten(0, 1), final if delta else final.mT, initial, tokens,
        None if cu_seqlens is None else cu_seqlens.contiguous(), scale, delta,
    )  # fmt: skip
    usage.count("gated_delta_rule" if delta else "mamba2_scan", "stepwise")
    return [out, final]


@_stepwise_op.register_fake
def _(*args: Any) -> list[Tensor]:
    return _results(Operands(*args[:9]), args[9])


stepwise = custom_ops.served(_stepwise_op)
