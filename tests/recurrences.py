"""Inputs for the gated delta rule and Mamba-2's scan, and both as token-by-token recurrences in float64."""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional

from samebits import ops

PER_TOKEN = ("q", "k", "v", "g", "beta", "x", "dt", "B", "C")


def _delta_tokens(q, k, v, g, beta, initial_state=None, scale=None, normalize_qk=False):
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.size(1) // x.size(1), 1) for x in (q, k))
    state = v.new_zeros(v.size(1), k.size(2), v.size(2)) if initial_state is None else initial_state
    outputs = [v[:0]]
    for q_t, k_t, v_t, g_t, beta_t in zip(q, k, v, g, beta, strict=True):
        state = state * g_t.exp()[:, None, None]
        error = v_t - (k_t[:, :, None] * state).sum(1)
        state = state + k_t[:, :, None] * (beta_t[:, None] * error)[:, None]
        outputs.append((q_t[:, :, None] * state).sum(1)[None])
    return torch.cat(outputs) * (k.size(2) ** -0.5 if scale is None else scale), state


def _mamba_tokens(x, dt, A, B, C, D=None, dt_bias=None, initial_state=None, dt_softplus=False, dt_limit=(0, None)):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (y.repeat_interleave(x.size(1) // y.size(1), 1) for y in (B, C))
    state = x.new_zeros(x.size(1), x.size(2), B.size(2)) if initial_state is None else initial_state
    outputs = [x[:0]]
    for x_t, dt_t, B_t, C_t in zip(x, dt, B, C, strict=True):
        state = state * (dt_t * A).exp()[:, None, None] + (dt_t[:, None] * x_t)[:, :, None] * B_t[:, None]
        outputs.append((state * C_t[:, None]).sum(2)[None])
    return torch.cat(outputs) + (0 if D is None else D[:, None] * x), state


def token_by_token(cu_seqlens=None, initial_state=None, **given):
    like, step = (given["v"], _delta_tokens) if "v" in given else (given["x"], _mamba_tokens)
    bounds = [row * like.size(1) for row in range(len(like) + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    results = [
        step(
            **{name: x.flatten(0, 1)[start:end] if name in PER_TOKEN else x for name, x in given.items()},
            initial_state=None if initial_state is None else initial_state[at],
        )
        for at, (start, end) in enumerate(pairwise(bounds))
    ]
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs).view(like.shape), torch.stack(finals)


def ours(**given):
    return (ops.gated_delta_rule if "v" in given else ops.mamba2_scan)(**given)


def problem(op, lengths, dtype, device="cpu", groups=1, heads=2, keys=16, values=16, decay=0.1, bare=False):
    """Arguments by name, and gradients for both results. A list of lengths is packed; a tuple is (batch, time)."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    packed, wide = isinstance(lengths, list), torch.promote_types(dtype, torch.float32)
    tokens, sequences = ((1, sum(lengths)), len(lengths)) if packed else (lengths, lengths[0])
    q, k, v = normal(*tokens, groups, keys), normal(*tokens, groups, keys), normal(*tokens, heads, values)
    if op == "delta":
        g = -decay * normal(*tokens, heads, dtype=wide).abs()
        given = {"q": q, "k": k / keys**0.5 if bare else k, "v": v, "g": g, "beta": normal(*tokens, heads).sigmoid()}
        more, state = {"normalize_qk": True, "scale": 0.7}, (sequences, heads, keys, values)
    else:
        A = -decay * (0.2 + normal(heads, dtype=wide).abs())
        given = {"x": v, "dt": normal(*tokens, heads), "A": A, "B": k / keys**0.5, "C": q}
        more = {"D": normal(heads), "dt_bias": normal(heads) / 2, "dt_softplus": True, "dt_limit": (0.2, 1.5)}
        state = (sequences, heads, values, keys)
    if not bare:
        given |= {**more, "initial_state": normal(*state, dtype=wide)}
    if packed:
        given["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return given, (normal(*v.shape), None if bare else normal(*state, dtype=wide))


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def evaluate(fn, given, upstream):
    """Both results, and the gradient of every floating-point argument under that argument's name."""
    leaves = {name: x.detach().requires_grad_() for name, x in given.items() if is_float(x)}
    out, final = fn(**given | leaves)
    used = [(y, grad.to(y.dtype)) for y, grad in zip((out, final), upstream, strict=True) if grad is not None]
    grads = torch.autograd.grad([y for y, _ in used], leaves.values(), [x for _, x in used], materialize_grads=True)
    return {"out": out.detach(), "final": final.detach(), **dict(zip(leaves, grads, strict=True))}


def exact(given, upstream):
    return evaluate(token_by_token, {name: x.double() if is_float(x) else x for name, x in given.items()}, upstream)


def errors(actual, expected):
    """Each result's largest error, as a share of its largest value."""
    return {
        name: float((actual[name].double() - x).abs().max() / x.abs().max().clamp(min=1e-30)) if x.numel() else 0.0
        for name, x in expected.items()
    }
