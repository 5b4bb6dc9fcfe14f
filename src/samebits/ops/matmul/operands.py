"""How a product's operands lie in memory. An operand is a matrix or a batch of them."""

from torch import Tensor


def batch_of(x: Tensor) -> tuple[int, int]:
    """The number of matrices, and the stride between them."""
    return (x.size(0), x.stride(0)) if x.dim() == 3 and x.size(0) > 1 else (1, 0)


def lines_of(x: Tensor) -> tuple[Tensor, bool, int]:
    """`x`, copied if neither side is dense; whether its last side is the dense one; and the other side's stride."""
    outer, inner = x.shape[-2:]
    if x.stride(-1) == 1 and inner > 1:
        return x, True, x.stride(-2) if outer > 1 else inner
    if x.stride(-2) == 1 and outer > 1:
        return x, False, x.stride(-1) if inner > 1 else outer
    if inner == 1:
        return x, True, x.stride(-2)
    return x.contiguous(), True, inner


def steps_of(x: Tensor) -> tuple[Tensor, int, int]:
    """`x`, copied if neither side is dense, and the strides of its last two sides. One of them is 1."""
    x, inner_last, line = lines_of(x)
    return (x, line, 1) if inner_last else (x, 1, line)


def broadcast_strides(addend: Tensor | None) -> tuple[int, int, int]:
    """Along the result's matrices, rows and columns."""
    sides = [] if addend is None else zip(addend.shape, addend.stride(), strict=True)
    *_, batch, row, column = 0, 0, 0, *(stride if size > 1 else 0 for size, stride in sides)
    return batch, row, column
