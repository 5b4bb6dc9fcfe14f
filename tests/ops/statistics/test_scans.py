"""Running products and logs of sums."""

from unittest import mock

import pytest
import torch

from samebits.ops._core.draws import Draw
from samebits.ops.statistics.reference.scan import scan
from tests.harness import DEVICES, assert_same_bits, overridden

OPS = {"cumprod": torch.cumprod, "logcumsumexp": torch.logcumsumexp}
each_op = pytest.mark.parametrize("name", OPS)
each_device = pytest.mark.parametrize("device", DEVICES)


@each_op
@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_values_and_gradients_against_float64(name, dtype, device):
    x = 1 + Draw(name).values(1, 30_001, 1, dtype=dtype) / 100
    wide = x.to(torch.promote_types(dtype, torch.float64)).requires_grad_()
    x = x.to(device).requires_grad_()
    with overridden() as ran:
        ours = OPS[name](x, -2)
        (grad,) = torch.autograd.grad(ours.real.sum(), x)
    exact = OPS[name](wide, -2)
    (exact_grad,) = torch.autograd.grad(exact.real.sum(), wide)
    assert ran[f"{name}/{'two_rows' if dtype.is_complex else 'scan'}"]
    # Rounding errors walk at random: about the root of the length, in float32's last place.
    lost = torch.finfo(dtype).eps + 400 * 2**-23
    torch.testing.assert_close(ours.cpu().to(exact.dtype), exact, rtol=lost, atol=0)
    if dtype != torch.bfloat16:  # in which PyTorch's formula loses the gradient
        torch.testing.assert_close(grad.cpu().to(exact.dtype), exact_grad, rtol=10 * lost, atol=lost)


@each_op
@each_device
def test_a_result_depends_only_on_the_values_up_to_it(name, device):
    x = Draw(name, device).values(9003, near_one=True)
    with overridden():
        whole = OPS[name](x[1:], 0)
        assert_same_bits(OPS[name](x[1:4500].clone(), 0), whole[:4499])
        assert_same_bits(OPS[name](x.repeat_interleave(2)[2::2], 0), whole)


@each_device
def test_a_log_near_zero_keeps_its_digits(device):
    x = torch.tensor([-torch.inf, -torch.inf, 0, -30, -29], device=device)
    with overridden():
        ours = x.logcumsumexp(0)
    torch.testing.assert_close(ours, x.double().logcumsumexp(0).float(), rtol=1e-5, atol=0)


def test_every_form_of_cumprod():
    x = Draw("forms").values(50, near_one=True)
    with overridden() as ran:
        expected = x.cumprod(0)
        assert_same_bits(x.clone().cumprod_(0), expected)
        assert_same_bits(torch.cumprod(x, 0, out=torch.empty(0)), expected)
        assert_same_bits(torch.cumprod(x, 0, out=torch.empty(0, dtype=torch.float64)), x.double().cumprod(0))
        assert_same_bits(torch.arange(1, 9).cumprod(0, dtype=torch.float32), torch.arange(1.0, 9).cumprod(0))
        with pytest.raises(RuntimeError, match="dtype"):
            x.cumprod_(0, dtype=torch.float64)
        with pytest.raises(RuntimeError, match="more than one element"):
            x[:1].expand(5).cumprod_(0)
    assert ran["cumprod"] == 7


def test_several_rows_and_integers_stay_with_pytorch():
    with overridden() as ran:
        torch.ones(2, 5).cumprod(1), torch.ones(5, dtype=torch.int32).cumprod(0), torch.ones(()).logcumsumexp(0)
        with pytest.raises(IndexError):
            torch.ones(5).cumprod(1)
    assert not ran


def test_three_levels_of_tiles_keep_the_order():
    kernels = pytest.importorskip("samebits.ops.statistics.kernels.scan", exc_type=ImportError)
    import triton.language as tl

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A compiled kernel's tile is fixed, so there the input must be long.
    small = {"SHARED": tl.constexpr(1), "THREADS": tl.constexpr(2), "RUN": tl.constexpr(4), "_TILE": 8}
    x = 1 + Draw("levels").values(4096**2 + 5 if device == "cuda" else 75) / 1000
    with mock.patch.multiple(kernels, **(small if device == "cpu" else {"_TILE": kernels._TILE})):
        assert_same_bits(kernels.scan(x.to(device), "product"), scan(x, "product"))
