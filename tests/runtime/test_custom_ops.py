"""Our own kernels for a custom op serve the calls that nothing below autograd needs to see."""

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from samebits.runtime import custom_ops


@torch.library.custom_op("samebits_tests::scaled_square", mutates_args=())
def _op(x: Tensor, factor: float) -> Tensor:
    return (x * x * factor).view(x.shape)


_op.register_fake(lambda x, factor: torch.empty_like(x))


def _remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.factor = inputs[1]


square = custom_ops.served(_op, lambda ctx, grad: (2 * ctx.factor * ctx.saved_tensors[0] * grad, None), _remember)


def test_plain_calls_skip_the_ops_own_kernels_and_others_do_not():
    def by_torch(x):
        return type(square(x.requires_grad_(), 3.0).grad_fn).__name__ != "scaled_squareBackward"

    assert not by_torch(torch.ones(3))
    assert by_torch(torch.ones(3, device="meta")) and by_torch(torch._neg_view(torch.ones(3)))
    with FlopCounterMode(display=False):
        assert by_torch(torch.ones(3))
    with torch.inference_mode():
        assert square(torch.ones(2), 3.0).tolist() == [3, 3]


def test_gradients_of_both_orders_and_a_result_changed_in_place():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: square(x, 3.0).mul_(2), x)
    assert torch.autograd.gradgradcheck(lambda x: square(x, 3.0), x)
    with torch.no_grad():
        assert not square(x, 3.0).requires_grad


def test_tracers_see_the_op():
    x = torch.randn(3, requires_grad=True)
    assert "scaled_square" in make_fx(lambda x: square(x, 3.0))(x).code
    out = torch.compile(lambda x: square(x, 3.0), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 6 * x)


def test_an_op_with_no_formula_still_refuses_a_gradient():
    op = torch.library.custom_op(
        "samebits_tests::doubled", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with pytest.raises(RuntimeError, match="no autograd formula"):
        custom_ops.served(op)(torch.ones(1, requires_grad=True)).backward()
