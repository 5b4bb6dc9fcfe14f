"""Normalisation of float32 or narrower values. After the statistics, each step is one float32 operation."""

from torch import Tensor

from samebits.ops.reductions.reference.totals import moments, square_root, store, total


def normalise(
    out: Tensor, means: Tensor | None, scales: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    """Layer norm of a matrix's rows, or without `means` RMS norm. All tensors are contiguous, and not empty.

    `scales` takes the reciprocals of the standard deviations.
    """
    y, width = x.float(), x.size(1)
    if means is None:
        spread = total(x, "square", width)
    else:
        mean, spread = moments(x, width)
        store(means, mean)
        y = y - mean.float()[:, None]
    scale = square_root(spread + eps).reciprocal().float()
    store(scales, scale)
    y = y * scale[:, None]
    y = y if weight is None else y * weight.float().view(-1)
    store(out, y if bias is None else y + bias.float().view(-1))


def standardise(
    out: Tensor, means: Tensor | None, scales: Tensor | None, x: Tensor, mean: Tensor, variance: Tensor,
    weight: Tensor | None, bias: Tensor | None, eps: float, group: int,
) -> None:  # fmt: skip
    """Normalise [samples, channels, places] by given statistics, and leave those that a backward pass takes.

    There is one for each `group` of channels in each sample, or with a group of 0 one for each channel.
    """
    scale = square_root((variance.float() + eps).double()).float().reciprocal()
    if means is not None and scales is not None:
        store(means, mean)
        store(scales, scale)
    centre, factor = (each.float().repeat_interleave(group or 1).view(-1, x.size(1), 1) for each in (mean, scale))
    y = (x.float() - centre) * (factor if weight is None else factor * weight.float().view(-1, 1))
    store(out, y if bias is None else y + bias.float().view(-1, 1))
