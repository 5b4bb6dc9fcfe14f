"""Our ops with the signatures of transformers' functions. `NotImplemented` leaves a call to transformers.

Keyword-only parameters are those that its plain-torch code lacks and its kernel packages honour.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits import ops
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES

_ACTIVATIONS: dict[str | None, Any] = {None: None, "silu": "silu", "swish": "silu"}
_WIDEST_FILTER = 8


def are_plain(*tensors: Tensor) -> bool:
    """A DTensor or a quantised weight has rules of its own."""
    return all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors)


def causal_loss(
    logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100, shift_labels: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    if logits.dtype not in FLOATS or target.dtype not in INDEX_TYPES or logits.numel() != target.numel() * vocab_size:
        return NotImplemented
    rows, target = logits.reshape(-1, vocab_size), target.reshape(-1).to(logits.device)
    if rows.requires_grad and torch.is_grad_enabled():
        rows = rows.clone()  # The model returns its logits, and the caller may change them before the backward pass.
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = ops.fused_cross_entropy(rows, target, ignore_index=ignore_index, reduction=reduction).float()
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def experts_with(flags: dict[str, bool]) -> Callable[..., Any]:
    """The forward pass of the experts that have these attributes."""

    def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if any(getattr(self, name, None) != value for name, value in flags.items()):
            return NotImplemented
        up, down = self.gate_up_proj, self.down_proj
        if not are_plain(up, down) or up.dtype not in FLOATS or up.size(0) != self.num_experts:
            return NotImplemented
        if top_k_index.dim() != 2 or top_k_index.dtype not in INDEX_TYPES or top_k_weights.shape != top_k_index.shape:
            return NotImplemented
        plan = ops.TokenPlan(top_k_index, self.num_experts)
        inner = _project(ops.permute_tokens(hidden_states.to(up.dtype), plan), up, plan)
        rows = _project(self._apply_gate(inner), down, plan)
        return ops.unpermute_tokens(rows, plan, top_k_weights).to(hidden_states.dtype)

    return experts


def _project(rows: Tensor, weight: Tensor, plan: ops.TokenPlan) -> Tensor:
    """transformers multiplies in the weights' dtype, whatever autocast says."""
    with torch.autocast(weight.device.type, enabled=False):
        return ops.grouped_mm(rows.to(weight.dtype), weight.mT, plan.offsets)


def _boundaries(seq_idx: Tensor, given: Tensor | None) -> Tensor:
    """Where sequences start in a batch laid end to end. Unless the collator gave that too, it takes a host sync."""
    if given is not None and seq_idx.size(0) == 1:
        return given.to(seq_idx.device)
    starts = F.pad(seq_idx.diff(dim=1) != 0, (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _kept(state: Tensor | None) -> Tensor | None:
    """A cache overwrites its state in place, before the backward pass."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    dilation: int = 1, *, seq_idx: Tensor | None = None, cu_seq_lens_q: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    if dilation != 1 or activation not in _ACTIVATIONS or weight.size(-1) > _WIDEST_FILTER:
        return NotImplemented
    (batch, channels, length), activation = hidden_states.shape, _ACTIVATIONS[activation]
    run: Callable[..., Tensor] = ops.causal_conv1d
    if seq_idx is None:
        return run(hidden_states, weight, bias, activation=activation).to(hidden_states.dtype)
    if seq_idx.shape != (batch, length):
        return NotImplemented  # A cache has put earlier tokens in front.
    packed = hidden_states.mT.reshape(1, batch * length, channels).mT
    out = run(packed, weight, bias, activation=activation, cu_seqlens=_boundaries(seq_idx, cu_seq_lens_q))
    return out.mT.reshape(batch, length, channels).mT.to(hidden_states.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    *, cu_seqlens: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    if cu_seqlens is not None and query.size(0) != 1:
        return NotImplemented
    out, state = ops.gated_delta_rule(
        query, key, value, g, beta, initial_state=_kept(initial_state), normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=None if cu_seqlens is None else cu_seqlens.to(query.device),
    )  # fmt: skip
    return out.to(query.dtype), state if output_final_state else None


def scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    dt_bias: Tensor | None = None, initial_states: Tensor | None = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False,
    *, z: Tensor | None = None, seq_idx: Tensor | None = None, cu_seq_lens_q: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    shape, bounds = hidden_states.shape, None
    if z is not None or (D is not None and D.dim() != 1):
        return NotImplemented
    if seq_idx is not None:
        if seq_idx.shape != shape[:2] or initial_states is not None:
            return NotImplemented
        bounds = _boundaries(seq_idx, cu_seq_lens_q)
        hidden_states, dt, B, C = (each.flatten(0, 1)[None] for each in (hidden_states, dt, B, C))
    out, state = ops.mamba2_scan(
        hidden_states, dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus,
        dt_limit=(dt_limit[0], dt_limit[1]), initial_state=_kept(initial_states), cu_seqlens=bounds,
    )  # fmt: skip
    if bounds is not None and return_final_states:
        # Of the last sequence in each row.
        ends = torch.arange(1, shape[0] + 1, device=bounds.device) * shape[1]
        state = state[torch.searchsorted(bounds.long(), ends) - 1]
    return (out.reshape(shape), state) if return_final_states else out.reshape(shape)


def whole_mixer(zxbcdt: Tensor, *_: Any, **__: Any) -> None:
    """mamba-ssm's fused layer adds with atomics. Given None, the model goes on to the convolution and the scan."""
