"""Causal convolution, beyond the cases that every tier runs."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from samebits import ops
from samebits.ops.sequence.samples import convolve
from tests.harness import assert_same_bits, counting, overridden
from tests.paths import device  # noqa: F401
from tests.samples import gradients

# ruff: noqa: F811

silu_conv = partial(ops.causal_conv1d, activation="silu")


def draw(batch, channels, time, width, channels_last, **options):
    """The upstream gradient, an input that is a slice of a wider tensor, a weight and a bias."""
    torch.manual_seed(0)
    x = torch.randn(batch, *((time, channels + 8) if channels_last else (channels, time + 8)), **options)[..., 8:]
    upstream, weight, bias = (torch.randn(s, **options) for s in ((batch, channels, time), (channels, width), channels))
    return upstream, x.mT if channels_last else x, weight, bias


@pytest.mark.parametrize(
    ("shape", "width", "channels_last", "activation", "biased"),
    [
        ((1, 2, 2057), 2, False, None, False),  # more than one program in time
        ((1, 2, 131), 1, True, None, True),
        ((2, 5, 3), 8, False, "silu", True),
        ((1, 130, 9), 3, True, "silu", False),
    ],
)
def test_matches_conv1d_in_float64(device, shape, width, channels_last, activation, biased):
    tensors = draw(*shape, width, channels_last, device=device)[: 3 + biased]
    with overridden(fill_memory=True) as ran:
        ours = gradients(partial(ops.causal_conv1d, activation=activation), *tensors)
    assert ran[f"causal_conv1d/{'channels' if channels_last else 'time'}_last"] == 2
    assert all((x.mT if channels_last else x).is_contiguous() for x in ours[:2])
    exact = gradients(partial(convolve, activation=activation), *(x.double() for x in tensors))
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).abs().max() <= 2e-6 * wanted.abs().max()


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sequence_gives_the_same_bits_packed_as_alone(device, channels_last):
    upstream, x, *parameters = draw(1, 3, 19, 4, channels_last, device=device)
    bounds = [0, 7, 9, 9, 19]
    # Neither neighbour may see these.
    x[..., 7:9] = upstream[..., 7:9] = torch.nan
    packed = partial(silu_conv, cu_seqlens=torch.tensor(bounds, dtype=torch.int32, device=device))
    together = gradients(packed, upstream, x, *parameters)[:2]
    for start, end in list(pairwise(bounds))[::3]:
        alone = gradients(silu_conv, upstream[..., start:end], x[..., start:end], *parameters)[:2]
        for part, whole in zip(alone, together, strict=True):
            assert part.isfinite().all()
            assert_same_bits(part, whole[..., start:end])


def test_infinity_at_the_end_reaches_only_the_tap_that_saw_it(device):
    upstream, x, weight, _ = draw(1, 1, 5, 2, False, device=device)
    x[..., -1] = torch.inf
    assert gradients(ops.causal_conv1d, upstream, x, weight)[2].isfinite().tolist() == [[True, False]]


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_input(shape):
    tensors = draw(*shape, 4, False)
    result, _, *rest = gradients(silu_conv, *tensors)
    assert result.shape == shape and all(map(torch.equal, rest, map(torch.zeros_like, tensors[2:])))


def test_compiles_whole():
    tensors, packed = draw(1, 3, 9, 4, True), partial(silu_conv, cu_seqlens=torch.tensor([0, 4, 9]))
    compiled = torch.compile(lambda *args: packed(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    with counting() as ran:
        for ours, expected in zip(gradients(compiled, *tensors), gradients(packed, *tensors), strict=True):
            assert_same_bits(ours, expected)
    assert ran["causal_conv1d/channels_last"] == 4


def test_autocast_keeps_the_parameters_precise():
    upstream, x, weight, bias = draw(1, 3, 9, 4, True)
    with torch.autocast("cpu", torch.bfloat16):
        result, *rest = gradients(lambda *args: silu_conv(*args).mul_(1), upstream.bfloat16(), x, weight, bias)
    assert_same_bits(result, silu_conv(x.bfloat16(), weight, bias))
    assert {each.dtype for each in rest} == {torch.float32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(2, 1, 4)}, r"\[channels=2, width\], not \[2, 1, 4\]"),
        ({"weight": torch.ones(2, 9)}, "from 1 to 8, not 9"),
        ({"bias": torch.ones(3)}, "channels=2"),
        ({"activation": "relu"}, "not 'relu'"),
        ({"cu_seqlens": torch.tensor([0, 4])}, r"steps \(5\); got \[0, 4\]"),
        ({"cu_seqlens": torch.tensor([0, 3, 2, 5])}, "must ascend"),
        ({"cu_seqlens": torch.tensor([0, 5]), "input": torch.ones(2, 2, 5)}, "batch=1"),
    ],
)
def test_bad_calls(change, message):
    with pytest.raises(ValueError, match=message):
        ops.causal_conv1d(**{"input": torch.ones(1, 2, 5), "weight": torch.ones(2, 4)} | change)


@pytest.mark.parametrize("channels_last", [False, True])
def test_second_derivatives(channels_last):
    _, x, weight, bias = draw(1, 3, 7, 4, channels_last, dtype=torch.float64)
    bias[0] = -1000  # where exp(-z) overflows
    packed = partial(silu_conv, cu_seqlens=torch.tensor([0, 2, 7]))
    assert torch.autograd.gradgradcheck(packed, [each.requires_grad_() for each in (x, weight, bias)], fast_mode=True)
