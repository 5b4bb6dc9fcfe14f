"""The backward of pooling boxes, where a pixel's weight in a bin is a product of one for its row and its column."""

import torch
from torch import Tensor


def gather(
    out: Tensor, grad: Tensor, image_of: Tensor, down: Tensor, across: Tensor, argmax: Tensor | None, sensitive: bool
) -> None:
    """Fill `out`, given tables of [boxes, bins, pixels] weights along y and x.

    From 0, a pixel adds `grad * (down * across)` for each box in turn, and within it each bin in row-major order,
    unless that weight is 0 or an `argmax` names another pixel. If `sensitive` each bin has channels of its own.
    """
    total = out.new_zeros(out.shape, dtype=down.dtype)
    (height, width), (_, channels, rows, columns) = out.shape[2:], grad.shape
    pixel = torch.arange(height * width, device=out.device).view(height, width)
    for k, n in enumerate(image_of.tolist()):
        for row in range(rows):
            for column in range(columns):
                weight = down[k, row].unsqueeze(1) * across[k, column]
                adds = weight != 0
                if argmax is not None:
                    adds = adds & (argmax[k, :, row, column].view(channels, 1, 1) == pixel)
                target = total[n, row * columns + column :: rows * columns] if sensitive else total[n]
                target += torch.where(adds, grad[k, :, row, column].to(total.dtype).view(channels, 1, 1) * weight, 0)
    out.copy_(total)
