import pytest
import torch
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.errors import UnsupportedError
from samebits.formats import report
from samebits.ops._core.refusing import in_backward, refuse


def test_it_raises_across_batches_only():
    with samebits.reproducible():
        refuse("mm")
    with (
        samebits.reproducible(across="batches"),
        pytest.raises(UnsupportedError, match=r"^mm in complex64 is"),
    ):
        refuse("mm", "in complex64")


def test_warn_only_warns_once_and_lists_the_op(tmp_path):
    mode = samebits.reproducible(across="batches", warn_only=True, run_dir=tmp_path)
    with pytest.warns(samebits.SamebitsWarning) as seen, mode:
        refuse("mm")
        refuse("mm")
    assert sum("mm ran because of warn_only" in str(each.message) for each in seen) == 1
    assert report.read(tmp_path)["nondeterministic_ops"] == ["mm (across batches)"]


class Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        seen.append(("forward", in_backward()))
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        refuse("mm")
        ctx.seen.append(("backward", in_backward()))
        return upstream, None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_no_backward_pass(reentrant):
    seen = []

    def block(x):
        with torch.no_grad():
            seen.append(("no_grad", in_backward()))
        return Watched.apply(x, seen).sin()

    with samebits.reproducible(across="batches"):
        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [("no_grad", False), ("forward", False)] * 2 + [("backward", True)]


def test_a_gradient_inside_a_checkpoint_is_computed_alike_both_times():
    seen = []

    def block(x):
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(Watched.apply(inner, seen), inner)
        return (x * slope).sin()

    with samebits.reproducible(across="batches"):
        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert seen == [("forward", False), ("backward", True)] * 2


def test_an_optimizer_may_use_any_op_but_its_closure_may_not():
    class Optimizer(torch.optim.Optimizer):
        def step(self, closure):
            refuse("linalg_eigh")
            closure()

    def closure():
        refuse("linalg_svd")

    optimizer = Optimizer([torch.ones(1)], {})
    with samebits.reproducible(across="batches"), pytest.raises(UnsupportedError, match="linalg_svd"):
        optimizer.step(closure)
