"""A few steps of the optimizers, and calls of the ops around them."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Call, forward
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.samples import any_shape, small, typical, upto

_SIZES = 1100, 1, 37


def _steps(draw: Draw, /, kind: str, dtype: torch.dtype = F32, steps: int = 3, **options: Any) -> Call:
    def train(start: Tensor, gradients: Tensor) -> Tensor:
        weights = [x.clone() for x in start.split(_SIZES)]
        optimizer = getattr(torch.optim, kind)(weights, lr=2**-6, **options)
        for row in gradients:
            # Some are not aligned.
            for weight, gradient in zip(weights, row.split(_SIZES), strict=True):
                weight.grad = gradient
            optimizer.step()
        return torch.cat(weights)

    count = sum(_SIZES)
    return forward(train, draw.between(-2, 2, count, dtype=dtype), draw.between(-1, 1, steps, count, dtype=dtype))


def _step(draw: Draw, count: int) -> Call:
    def train(start: Tensor, gradient: Tensor) -> Tensor:
        weight = start.clone()
        weight.grad = gradient
        torch.optim.AdamW([weight]).step()
        return weight

    return forward(train, draw.values(count), draw.values(count))


def _clipped(draw: Draw) -> Call:
    def clip(x: Tensor) -> Tensor:
        weights = [torch.empty_like(part) for part in x.split(_SIZES)]
        for weight, gradient in zip(weights, (clipped := x.clone()).split(_SIZES), strict=True):
            weight.grad = gradient
        torch.nn.utils.clip_grad_norm_(weights, 0.7)
        return clipped

    return forward(clip, draw.values(sum(_SIZES)))


def _scales(draw: Draw) -> Call:
    def follow(start: Tensor) -> Tensor:
        scaler = torch.amp.GradScaler(start.device.type, float(start), 1.7, 0.3, 2)
        weight = torch.zeros(1, device=start.device)
        optimizer, scales = torch.optim.SGD([weight]), []
        for gradient in (1, 1, 1, torch.inf, 1, 1):
            scales.append(scaler.scale(torch.ones_like(weight)))
            weight.grad = torch.full_like(weight, gradient)
            scaler.unscale_(optimizer)
            scaler.update()
        return torch.cat(scales).to(start.dtype)

    return forward(follow, draw.between(100, 200, 1))


HARDWARE = {
    "adam": [
        typical("one_pass: AdamW", _steps, "AdamW"),
        any_shape("one_pass: one tensor", _step, upto(5000)),
        small("one_pass: AMSGrad in bfloat16", _steps, "Adam", BF16, 1, amsgrad=True, weight_decay=0.1, maximize=True),
        small("one_pass: Adam in float64", _steps, "Adam", F64, 2, betas=(0.5, 0.9)),
    ],
    "sgd": [
        small("one_pass: Nesterov", _steps, "SGD", momentum=0.9, nesterov=True, weight_decay=0.1),
        small("one_pass: float16", _steps, "SGD", F16, 1),
    ],
    "foreach": [small("each: clipping", _clipped)],
    "update_scale": [small("float64: growth and backoff", _scales)],
}
