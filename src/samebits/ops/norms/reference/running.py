"""The running statistics of batch norm."""

from torch import Tensor


def update(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    """In the dtype of `mean`. `variance` is the biased one of `count` values. All are contiguous vectors."""
    kept, taken, many, fewer = (mean.new_full((), each) for each in (1 - momentum, momentum, count, count - 1))
    for running, new in (running_mean, mean), (running_var, variance * (many / fewer)):
        running.copy_(running.to(new.dtype) * kept + new * taken)
