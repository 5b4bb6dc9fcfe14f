"""The gated delta rule and Mamba-2's scan. Both are the chunked recurrence of `reference/recurrent.py`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core import backend
from samebits.ops._core.arguments import autocast, flag
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.reference.order import accumulator
from samebits.ops.sequence.reference import recurrent as reference
from samebits.ops.sequence.reference.recurrent import Operands, Options, state_shape
from samebits.ops.sequence.stepwise import stepwise
from samebits.runtime import custom_ops, level, usage
from samebits.runtime.level import Level

# Head sizes are padded to a multiple of this, so that every row starts on 16 bytes.
_ALIGNMENT = 8


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and final state of `S *= exp(g); S += outer(k, beta * (v - k @ S)); out = scale * q @ S`.

    `q` and `k` are [batch, time, groups, K], `v` is [batch, time, heads, V], and `g` and `beta` are
    [batch, time, heads]. Each group serves `heads // groups` consecutive heads. States are [sequences, heads, K, V].
    `scale` defaults to `K ** -0.5`. `normalize_qk` first divides `q` and `k` by `sqrt(sum of squares + 1e-6)`.

    With `cu_seqlens` the batch is one row, in which sequence n is tokens `cu_seqlens[n]:cu_seqlens[n + 1]`. Chunks are
    counted from each sequence's own start and taken in order, so it has the same bits packed as alone. Across
    batches the tokens are taken one at a time, so a sequence may also be cut anywhere and go on from its final state.
    """
    x = _checked(Operands(q, k, v, g, beta, None, None, None, initial_state), cu_seqlens, ("q", "k", "v", "g"))
    scale = float(k.size(3) ** -0.5 if scale is None else scale)
    return _run(x, cu_seqlens, Options(scale, flag("normalize_qk", normalize_qk)))


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and final state of `S = exp(step * A) * S + step * outer(x, B); out = S @ C + D * x`.

    `step` is `dt + dt_bias`, through softplus if `dt_softplus`, clamped to `dt_limit`. `x` is [batch, time, heads, P],
    `dt` is [batch, time, heads], `B` and `C` are [batch, time, groups, N], and `A`, `D` and `dt_bias` are [heads].
    States are [sequences, heads, P, N]. Groups, `cu_seqlens` and the order are as in `gated_delta_rule`.
    """
    if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit must be (lowest, highest), got {dt_limit}")
    operands = _checked(Operands(C, B, x, dt, None, A, D, dt_bias, initial_state), cu_seqlens, ("C", "B", "x", "dt"))
    options = Options(1.0, False, flag("dt_softplus", dt_softplus), float(dt_limit[0]), float(dt_limit[1]))
    return _run(operands, cu_seqlens, options)


def _checked(x: Operands, cu_seqlens: Tensor | None, first_names: tuple[str, str, str, str]) -> Operands:
    """The operands, after autocast, which treats the first three as it does those of a matrix product."""
    names = (*first_names, "beta", "A", "D", "dt_bias", "initial_state")
    optional = ("A" if first_names[0] == "q" else "beta", *names[6:])
    for name, given in (*zip(names, x, strict=True), ("cu_seqlens", cu_seqlens)):
        if not (isinstance(given, Tensor) or (given is None and name in (*optional, "cu_seqlens"))):
            raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
    device = x.v.device
    for name, part in zip(names, x, strict=True):
        if part is not None and part.dtype not in FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {part.dtype}")
        if part is not None and part.device != device:
            raise ValueError(f"{name} is on {part.device} and {names[2]} on {device}; move them to one device")
    x = Operands(autocast(x.q), autocast(x.k), autocast(x.v), *x[3:])
    if not x.q.dtype == x.k.dtype == x.v.dtype:
        raise TypeError(f"{', '.join(names[:3])} must have one dtype, got {x.q.dtype}, {x.k.dtype}, {x.v.dtype}")
    for name, part in ((names[1], x.k), (names[2], x.v)):
        if part.dim() != 4 or part.size(2) == 0 or part.size(3) == 0:
            raise ValueError(f"{name} must be [batch, time, heads > 0, size > 0], got {list(part.shape)}")
    (batch, time, heads, _), groups = x.v.shape, x.k.size(2)
    if heads % groups:
        raise ValueError(f"the {heads} heads of {names[2]} must be a multiple of the {groups} of {names[1]}")
    if cu_seqlens is not None:
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"cu_seqlens must be int32 or int64, got {cu_seqlens.dtype}")
        if cu_seqlens.dim() != 1 or cu_seqlens.size(0) < 2:
            raise ValueError(f"cu_seqlens must be [sequences + 1], with one or more, got {list(cu_seqlens.shape)}")
        if cu_seqlens.device != device:
            raise ValueError(f"cu_seqlens is on {cu_seqlens.device}; move it to {device}")
        if batch != 1:
            raise ValueError(f"with cu_seqlens the batch must be 1, got {batch}; join the rows along time")
    keys, gates = (batch, time, groups, x.k.size(3)), (batch, time, heads)
    shapes = (keys, keys, x.v.shape, gates, gates, (heads,), (heads,), (heads,), state_shape(x, cu_seqlens))
    for name, part, shape in zip(names, x, shapes, strict=True):
        if part is not None and part.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(part.shape)}")
    return x


def _run(x: Operands, cu_seqlens: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    more_keys, more_values = -x.k.size(3) % _ALIGNMENT, -x.v.size(3) % _ALIGNMENT
    if not (more_keys or more_values):
        out, final = _Recurrence.apply(*x, cu_seqlens, *options)
        return out, final
    rows, columns = state_shape(x, cu_seqlens)[2:]
    q, k = functional.pad(x.q, (0, more_keys)), functional.pad(x.k, (0, more_keys))
    v = functional.pad(x.v, (0, more_values))
    more = (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT)
    initial = None if x.initial is None else functional.pad(x.initial, more)
    out, final = _Recurrence.apply(q, k, v, *x[3:8], initial, cu_seqlens, *options)
    return out[..., : x.v.size(3)].contiguous(), final[..., :rows, :columns].contiguous()


def _fits_kernels(x: Operands) -> bool:
    narrow = x.v.dtype != torch.float64 and x.k.size(3) <= reference.WIDEST_KEY
    return narrow and x.v.numel() > 0 and not backend.before_ampere(x.v.device)


def _name(x: Operands) -> str:
    return "gated_delta_rule" if x.A is None else "mamba2_scan"


@torch.library.custom_op("samebits::recurrence", mutates_args=())
def _forward_op(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None, A: Tensor | None, D: Tensor | None,
    bias: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, softplus: bool, low: float, high: float,
) -> list[Tensor]:  # fmt: skip
    """The output, the final state, and what is kept for backward."""
    x = Operands(q, k, v, gate, beta, A, D, bias, initial)
    results = backend.pick(reference.forward, x.v, _fits_kernels(x))(
        x, cu_seqlens, Options(scale, normalize, softplus, low, high)
    )
    usage.count(_name(x), "chunked")
    return results


@_forward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    x, cu_seqlens = Operands(*args[:9]), args[9]
    final = x.v.new_empty(state_shape(x, cu_seqlens), dtype=accumulator(x.v.dtype))
    return [
        x.v.new_empty(x.v.shape),
        final,
        *backend.pick(reference.workspace, x.v, _fits_kernels(x))(x, cu_seqlens, Options(*args[10:])),
    ]


@torch.library.custom_op("samebits::recurrence_backward", mutates_args=())
def _backward_op(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None, A: Tensor | None, D: Tensor | None,
    bias: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, softplus: bool, low: float, high: float,
    kept: list[Tensor], d_out: Tensor, d_final: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    x, options = Operands(q, k, v, gate, beta, A, D, bias, initial), Options(scale, normalize, softplus, low, high)
    grads = backend.pick(reference.backward, x.v, _fits_kernels(x))(x, cu_seqlens, options, kept, d_out, d_final)
    usage.count(_name(x), "backward")
    return grads


@_backward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in args[:9] if part is not None]


_forward, _backward = custom_ops.served(_forward_op), custom_ops.served(_backward_op)


class _Recurrence(torch.autograd.Function):
    """A formula registered on the op would cost the host more, since it would track all that is kept."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.stepwise = level.current >= Level.BATCHES
        out, final, *kept = (stepwise if ctx.stepwise else _forward)(*args)
        ctx.options = args[10:]
        ctx.save_for_backward(*args[:10], *kept)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_out = torch.zeros_like(saved[2]) if d_out is None else d_out
        # For a second derivative, or since the kernels' bits are not the reference's.
        if (again := torch.is_grad_enabled()) or level.current is Level.HARDWARE:
            x, options = Operands(*saved[:9]), Options(*ctx.options)
            grads = iter(reference.gradients(x, saved[9], options, d_out, d_final, create_graph=again))
        else:
            kept = _forward(*saved, *ctx.options)[2:] if ctx.stepwise else list(saved[10:])
            grads = iter(_backward(*saved[:10], *ctx.options, kept, d_out, d_final))
        return *(None if part is None else next(grads) for part in saved[:9]), *[None] * (1 + len(ctx.options))
