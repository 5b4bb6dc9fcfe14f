"""Inputs for the gated delta rule and Mamba-2's scan, and both as token-by-token recurrences in float64."""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional

from samebits import ops
from tests.harness import assert_same_bits, counting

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


# Products round their operands to a half type several times in a row. TF32 would miss float32's bound 100 times over.
_BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def assert_accurate(given, upstream):
    like = given["v" if "v" in given else "x"]
    with counting() as ran:
        actual = evaluate(ours, given, upstream)
    assert ran["gated_delta_rule/backward"] + ran["mamba2_scan/backward"] == 1
    assert (actual["out"].dtype, actual["final"].dtype) == (like.dtype, torch.promote_types(like.dtype, torch.float32))
    found = errors(actual, exact(given, upstream))
    assert all(error < _BOUNDS[like.dtype] for error in found.values()), found


def assert_packed_as_alone(given, upstream):
    """Results and gradients. Those of A, D and dt_bias are sums over all sequences, and have no match."""
    packed, (d_out, d_final) = evaluate(ours, given, upstream), upstream
    for at, (start, end) in enumerate(pairwise(given["cu_seqlens"].tolist())):
        tokens, state = (slice(None), slice(start, end)), slice(at, at + 1)
        where = dict.fromkeys((*PER_TOKEN, "out"), tokens) | {"initial_state": state, "final": state}
        alone = {name: x[where[name]] if name in where else x for name, x in given.items() if name != "cu_seqlens"}
        for name, x in evaluate(ours, alone, (d_out[tokens], d_final[state])).items():
            if name in where:
                assert_same_bits(packed[name][where[name]], x)


def strided(given):
    """With the three large operands as slices of one projection, as models have them."""
    names = [name for name in given if name in "qkvxBC"]
    joined = torch.cat([given[name].flatten(2) for name in names], 2)
    parts = joined.split([given[name].shape[2:].numel() for name in names], 2)
    return given | {name: part.view_as(given[name]) for name, part in zip(names, parts, strict=True)}


def with_resets(given):
    """Some early tokens wipe out the state."""
    if "g" in given:
        g = given["g"].clone()
        g[:, 3:20:2], g[:, 8] = -1e30, -torch.inf
        return given | {"g": g}
    dt, x = given["dt"].clone(), given["x"].clone()
    dt[:, 3:20:2], x[:, 3:20:2] = 1e4, 0
    return given | {"dt": dt, "x": x}
