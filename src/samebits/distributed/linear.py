"""Tensor-parallel linear layers, whose all-reduce runs in chunks beside the matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from samebits.distributed.call import Operation
from samebits.distributed.collectives import start_all_reduce
from samebits.distributed.layout import Group, part
from samebits.distributed.shards import ShardedModule
from samebits.mode.settings import checked_integer
from samebits.runtime.flags import uncompiled


class _ParallelLinear(ShardedModule):
    def __init__(self, linear: nn.Linear, dim: int, group: Group | None, chunks: int, overlap: bool) -> None:
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"{type(self).__name__} takes the nn.Linear to shard, not a {type(linear).__name__}.")
        super().__init__(linear.weight.size(dim), group)
        self.chunks, self.overlap = checked_integer("chunks", chunks, 1, 1024), overlap
        self.weight = self._keep(linear.weight, dim)
        self.bias = None if linear.bias is None else self._keep(linear.bias, None if dim else 0)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input as a matrix, the weight and the bias, in the types that autocast gives a linear layer."""
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"{type(self).__name__} got the shape {list(x.shape)}. On this rank its last size must be "
                f"{weight.size(1)}: a column-parallel layer takes all features, and a row-parallel one its shard."
            )
        if torch.is_autocast_enabled(x.device.type) and weight.dtype != torch.float64 and not weight.is_complex():
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return x.reshape(-1, x.size(-1)), weight, bias

    def _summed_product(self, a: Tensor, b: Tensor) -> tuple[Tensor, Callable[[], object]]:
        """The sum over ranks of `a @ b`, and what to call before reading it.

        A product's bits can depend on its shape, so the chunks are the same with and without overlap.
        """
        out, works = a.new_empty(len(a), b.size(1)), []
        for chunk in range(self.chunks):
            rows = part(len(a), self.chunks, chunk)
            if rows:
                product = torch.mm(a[rows.start : rows.stop], b, out=out[rows.start : rows.stop])
                works.append(start_all_reduce(product, Operation("sum"), self.group, self.overlap))
        return out, lambda: [work.wait() for work in works]

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, shard={self.shard}, chunks={self.chunks}, overlap={self.overlap}"


class ColumnParallelLinear(_ParallelLinear):
    """Keeps this rank's `shard` of a layer's output features. It takes the whole input and gives that shard.

    Args:
        linear: The whole layer, the same on every rank. Its values are copied.
        group: The ranks that share the layer.
        chunks: How many pieces of rows the input's gradient is computed and reduced in.
        overlap: Whether a piece is reduced while the next is computed. It changes no bit.
    """

    _cut = ("weight", "bias")

    def __init__(self, linear: nn.Linear, group: Group | None = None, *, chunks: int = 4, overlap: bool = True) -> None:
        super().__init__(linear, 0, group, chunks, overlap)

    @uncompiled
    def forward(self, x: Tensor) -> Tensor:
        rows, weight, bias = self._operands(x)
        out: Tensor = _Column.apply(rows, weight, bias, self)
        return out.view(*x.shape[:-1], len(weight))


class RowParallelLinear(_ParallelLinear):
    """Keeps this rank's `shard` of a layer's input features. It takes that shard and gives the whole output.

    The arguments are those of `ColumnParallelLinear`. Here it is the output that is reduced in chunks.
    """

    def __init__(self, linear: nn.Linear, group: Group | None = None, *, chunks: int = 4, overlap: bool = True) -> None:
        super().__init__(linear, 1, group, chunks, overlap)

    @uncompiled
    def forward(self, x: Tensor) -> Tensor:
        rows, weight, bias = self._operands(x)
        out: Tensor = _Row.apply(rows, weight, self)
        return (out if bias is None else out + bias).view(*x.shape[:-1], len(weight))


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: _ParallelLinear) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_x, wait = ctx.layer._summed_product(grad, weight.conj()) if needs[0] else (None, tuple)
        grad_weight = grad.T @ x.conj() if needs[1] else None
        grad_bias = grad.sum(0) if needs[2] else None
        wait()
        return grad_x, grad_weight, grad_bias, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: _ParallelLinear) -> Tensor:
        ctx.save_for_backward(x, weight)
        out, wait = layer._summed_product(x, weight.T)
        wait()
        return out

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return grad @ weight.conj() if needs[0] else None, grad.T @ x.conj() if needs[1] else None, None
