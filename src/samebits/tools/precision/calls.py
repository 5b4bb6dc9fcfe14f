"""The ops that an audit watches, and how each is made again with no side effect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime.inspection import map_tensors, tensors_among
from samebits.tools.precision import emulation

aten = torch.ops.aten


class Op(NamedTuple):
    kind: str
    # The functional form.
    compute: Callable[..., Any]
    # The positions of the factors, which TF32 rounds. None for an op that is made of other ops.
    factors: tuple[int, ...] | None
    # Whether a GPU would use TF32 for these arguments if let.
    would_use: Callable[..., bool]
    dropout: int | None = None


def _product(name: str, first: int) -> Op:
    would_use = lambda *args: emulation.matmul_would_use(*args[first : first + 2])  # noqa: E731
    return Op("matmul", getattr(aten, name).default, (first, first + 1), would_use)


def _conv_gradients(*args: Any) -> Any:
    # The bias's is a plain sum.
    return aten.convolution_backward.default(*args[:10], [*args[10][:2], False])[:2]


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Any, **named: Any) -> Any:
    if query.dtype != torch.float64:
        return aten.scaled_dot_product_attention.default(query, key, value, mask, *rest, **named)
    # PyTorch's fallback is made of plain matmuls, whose factors can be rounded. It adds its mask to the scores.
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math.default(query, key, value, mask, *rest, **named)[0]


# At the backend's key, where autograd and autocast have done their part.
KERNELS = {
    **{name + form: _product(name, 0) for name in ("mm", "bmm") for form in ("", ".out")},
    **{
        name + form: _product(name, 1) for name in ("addmm", "baddbmm", "addbmm", "addmv") for form in ("", ".out", "_")
    },
    "_addmm_activation": _product("_addmm_activation", 1),
    "convolution": Op("conv", aten.convolution.default, (0, 1), lambda *a: emulation.conv_would_use(a[1], a[8])),
    "convolution_backward": Op("conv", _conv_gradients, (0, 1, 2), lambda *a: emulation.conv_would_use(a[2], a[9])),
}
# Above autograd, since their kernels' backward passes need workspaces that only a forward pass can fill.
COMPOSITES = {
    "scaled_dot_product_attention": Op(
        "attention", _attention, None, lambda *a: emulation.attention_would_use(*a[:3]), 4
    ),
    **{
        f"{name}.{form}": Op("rnn", getattr(getattr(aten, name), form), None, lambda *_: True, dropout)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form, dropout in (("input", 5), ("data", 6))
    },
}


@dataclass(frozen=True)
class Call:
    op: Op
    args: tuple[Any, ...]
    options: dict[str, Any]
    # For the backward pass of a composite: the gradients of its outputs.
    upstream: Sequence[Tensor | None] | None = None

    @classmethod
    def of(cls, op: Op, args: tuple[Any, ...], options: dict[str, Any]) -> "Call":
        """With no dropout, which would draw from the run's generator."""
        args = tuple(0.0 if at == op.dropout else value for at, value in enumerate(args))
        return cls(op, args, {name: value for name, value in options.items() if name != "out"})

    def with_factors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return replace(self, args=changed_factors(self.op, self.args, change))

    def widened(self) -> "Call":
        return replace(self, args=map_tensors(_wide, self.args), upstream=map_tensors(_wide, self.upstream))

    def __call__(self) -> list[Tensor]:
        if self.upstream is None:
            with torch.no_grad():
                return tensors_among(self.op.compute(*self.args, **self.options))
        with torch.enable_grad():
            args = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), self.args)
            outputs = [x for x in tensors_among(self.op.compute(*args, **self.options)) if x.requires_grad]
            pairs = [pair for pair in zip(outputs, self.upstream, strict=True) if pair[1] is not None]
            leaves = [x for x in tensors_among(args) if x.requires_grad]
            found = torch.autograd.grad([x for x, _ in pairs], leaves, [y for _, y in pairs], allow_unused=True)  # type: ignore[misc]
            return tensors_among(found)


def changed_factors(op: Op, args: tuple[Any, ...], change: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    return tuple(change(value) if at in (op.factors or ()) else value for at, value in enumerate(args))


def _wide(x: Tensor) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return x
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64).requires_grad_(x.requires_grad)
