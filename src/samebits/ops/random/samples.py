"""Calls of the random ops. Outside the mode each is its textbook formula on the same words, in float64."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops._core.calls import Call, backward, either, forward
from samebits.ops._core.draws import BF16, F16, F32, Draw
from samebits.ops._core.samples import any_shape, small, typical, upto
from samebits.ops.random.reference.philox import Key, threshold, words
from samebits.ops.random.reference.words import LIST_LENGTH

_SEED = 2**40 + 7


def _words(x: Tensor, list: int = 0) -> Tensor:
    return words(Key(_SEED, 0), torch.arange(x.numel(), device=x.device).view(x.shape) + list * LIST_LENGTH)


def _unit(x: Tensor, list: int = 0) -> Tensor:
    return (_words(x, list).double() + 0.5) / 2**32


def _gaussian(x: Tensor) -> Tensor:
    angle = _unit(x, 1)
    return (-2 * _unit(x).log()).sqrt() * (math.pi * (angle - angle.round())).sin()


def _generator(x: Tensor) -> torch.Generator:
    return torch.Generator(x.device).manual_seed(_SEED)


def _seeded_dropout(x: Tensor) -> Tensor:
    with torch.random.fork_rng(range(torch.cuda.device_count()) if x.is_cuda else []):
        torch.manual_seed(_SEED)
        return F.dropout(x, 0.3)


def _filled(draw: Draw, method: str, plain: Callable[[Tensor], Tensor], dtype: torch.dtype, *numbers: float) -> Call:
    def ours(x: Tensor) -> Tensor:
        filled: Tensor = getattr(torch.empty_like(x), method)(*numbers, generator=_generator(x))
        return filled

    return forward(either(ours, plain), draw.values(7, 303, dtype=dtype))


def _dropout(draw: Draw, dtype: torch.dtype, transposed: bool = False) -> Call:
    def plain(x: Tensor) -> Tensor:
        return x * (_words(x) >= threshold(0.3)) / 0.7

    x, upstream = draw.values(7, 303, dtype=dtype, special=300), draw.upstream(dtype=dtype)
    return backward(either(_seeded_dropout, plain), x.T if transposed else x, upstream=upstream, with_result=True)


def _of_length(draw: Draw, fn: Callable[[Tensor], Tensor], length: int) -> Call:
    return forward(fn, draw.values(length))


def _gamma_gradient(draw: Draw) -> Call:
    """PyTorch's series for small samples is its most exact."""
    return forward(torch.ops.aten._standard_gamma_grad, draw.between(0.5, 3, 20), draw.between(0.01, 0.1, 20))


HARDWARE = {
    "random": [
        typical("philox: uniform", _filled, "uniform_", lambda x: _unit(x) * 5 - 2, F32, -2, 3),
        small("philox: normal", _filled, "normal_", lambda x: _gaussian(x) * 3 + 1, F32, 1, 3),
        small("philox: exponential in float16", _filled, "exponential_", lambda x: _unit(x).log() / -2, F16, 2),
        any_shape("uniform", _of_length, lambda x: torch.rand_like(x, generator=_generator(x)), upto(5000)),
    ],
    "dropout": [
        small("philox: rows", _dropout, F32),
        typical("philox: rows in bfloat16", _dropout, BF16),
        small("philox: transposed", _dropout, F32, transposed=True),
        any_shape("flat", _of_length, _seeded_dropout, upto(5000)),
    ],
    "sample_gradient": [small("fraction: gamma", _gamma_gradient)],
}
