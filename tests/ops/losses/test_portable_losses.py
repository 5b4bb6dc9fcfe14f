"""Losses across hardware, with their gradients."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.calls import either
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops.losses.samples import plain_loss
from tests.harness import overridden
from tests.ops.portable import assert_all_same, assert_right, with_gradients
from tests.ops.reductions.ways import each_way, thorough

CLASSES = torch.tensor([3, 0, 4, 1, 3, 2])
LABELS = torch.tensor([[3, 0, -1, 1, 1], [2, 2, 4, -1, 0], [-1, 0, 0, 0, 0]]).repeat(2, 1)


def _weight(x):
    return torch.tensor([0.5, 2, 1, 0.25, 3]).to(x)


def _smoothed(x, **options):
    return F.cross_entropy(x, CLASSES.to(x.device), _weight(x), ignore_index=1, label_smoothing=0.1, **options)


def _ctc(x, **options):
    labels = torch.tensor([1, 1, 2], device=x.device)
    return F.ctc_loss(x.view(5, 2, 3), labels, [5, 3], [2, 1], **options)


LOSSES = {
    "smoothed": ("nll_loss", _smoothed),
    "one sample": ("nll_loss", lambda x, **options: F.nll_loss(x[0], CLASSES[0].to(x.device), _weight(x), **options)),
    "mse": ("mse_loss", lambda x, **options: F.mse_loss(x, x.flip(0), **options)),
    "huber": ("huber_loss", lambda x, **options: F.huber_loss(x, x.flip(0), delta=0.3, **options)),
    "binary": (
        "binary_cross_entropy",
        lambda x, **options: F.binary_cross_entropy(x, x.detach().flip(0), _weight(x), **options),
    ),
    "logits": (
        "binary_cross_entropy",
        lambda x, **options: F.binary_cross_entropy_with_logits(x * 9 - 4, x.flip(0), pos_weight=_weight(x), **options),
    ),
    "margin": ("margin_loss", lambda x, **options: F.multi_margin_loss(x, CLASSES.to(x.device), 2, 0.5, **options)),
    "labels": ("margin_loss", lambda x, **options: F.multilabel_margin_loss(x * 4, LABELS.to(x.device), **options)),
    "ctc": ("ctc_loss", _ctc),
}
# The samples cover the others.
UNSAMPLED = "smoothed", "one sample", "labels"


@each_way
@pytest.mark.parametrize(("reduction", "dtype"), [("mean", F32), thorough("none", F32), thorough("sum", F64)])
@pytest.mark.parametrize("name", [name if name in UNSAMPLED else thorough(name) for name in LOSSES])
def test_each_way_gives_the_same_right_bits(name, reduction, dtype, way):
    op, loss = LOSSES[name]
    fn, x = partial(loss, reduction=reduction), Draw("losses").between(0.1, 0.9, 6, 5, dtype=dtype)
    expected = assert_right(fn, x, ran=op, ulps=16)
    with overridden(across="hardware"), way() as device:
        assert_all_same(with_gradients(fn, x.to(device)), expected)


@each_way
@pytest.mark.parametrize("dtype", [F32, thorough(BF16), thorough(F16), thorough(F64)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_each_way_fuses_cross_entropy_alike(overwrite, dtype, way):
    loss = either(partial(ops.fused_cross_entropy, overwrite_logits=overwrite), plain_loss)

    def fn(x):
        target = torch.tensor([4099, -100, 7], device=x.device)
        return loss(x.clone(), target, z_loss=0.01).to(x.dtype)

    x = Draw("logits").between(-9, 9, 3, 4100, dtype=dtype)
    x[0, :50] = -torch.inf
    expected = assert_right(fn, x, ran="fused_cross_entropy", ulps=16)
    with overridden(across="hardware"), way() as device:
        assert_all_same(with_gradients(fn, x.to(device)), expected)


@each_way
def test_fused_cross_entropy_lets_nan_through_but_not_from_an_ignored_row(way):
    x = torch.zeros(4, 9)
    x[0, 1], x[1, 2], x[2, 3] = torch.nan, torch.inf, torch.nan
    with overridden(across="hardware"), way() as device:
        target = torch.tensor([0, 0, -100, 0], device=device)
        losses, grad = with_gradients(lambda x: ops.fused_cross_entropy(x, target, reduction="none"), x.to(device))
    assert losses.isnan().tolist() == grad.isnan().all(1).tolist() == [True, True, False, False]
    assert not grad[2].any()


@pytest.mark.thorough
def test_a_float16_mean_of_many_targets_has_a_gradient():
    x, target = torch.zeros(70_000, 2, dtype=F16, requires_grad=True), torch.zeros(70_000, dtype=torch.int64)
    with overridden(across="hardware"):
        F.nll_loss(x, target).backward(torch.tensor(7000, dtype=F16))
    assert (x.grad[:, 0] == -0.1).all()


def test_bad_values_are_named():
    x = torch.full((6, 5), 0.5)
    with overridden(across="hardware"):
        with pytest.raises(IndexError, match="Target 5 is out of bounds"):
            F.nll_loss(x, CLASSES + 1, _weight(x))
        with pytest.raises(IndexError, match="target 5 is outside"):
            ops.fused_cross_entropy(x, CLASSES + 1)
        with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
            F.binary_cross_entropy(-x, x)
        with pytest.raises(RuntimeError, match="Give 0 to 4"):
            F.multi_margin_loss(x, CLASSES + 1)
        with pytest.raises(RuntimeError, match="Give 0 to 4"):
            F.ctc_loss(x[:, None], torch.tensor([[5]]), [6], [1])
