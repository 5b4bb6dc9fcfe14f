"""Across batches, sorting and selection give the first places of a stable sort."""

import itertools

import pytest
import torch

import samebits
from samebits.ops._core.draws import BF16, F32, F64, Draw
from tests.harness import DEVICES, counting


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [F32, BF16, F64, torch.int64], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((30,), 0), ((3, 25, 4), 1), ((50, 1500), -1), ((2, 70_000), 1)])
def test_the_earliest_of_equals_comes_first(shape, dim, dtype, device):
    x = Draw("ties", device).index(*shape, size=9, skewed=False).to(dtype)
    if dtype.is_floating_point:
        x[x == 8], x[x == 0] = torch.nan, -torch.inf
    length = x.size(dim)
    for k, largest in itertools.product((1, 5, length // 2, length), (True, False)):
        expected = x.sort(dim=dim, descending=largest, stable=True)
        first = [each.narrow(dim, 0, k).contiguous() for each in expected]
        with samebits.reproducible(across="batches"), counting() as ran:
            out = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
            pairs = [
                (x.sort(dim, largest), expected),
                (x.topk(k, dim, largest), first),
                (torch.topk(x, k, dim, largest, sorted=False, out=out), first),
            ]
            if not largest:
                pairs.append((x.kthvalue(k, dim), [each.select(dim, -1) for each in first]))
                pairs.append((x.kthvalue(k, dim, True), [each.narrow(dim, -1, 1) for each in first]))
        assert ran["ties"] or ran["topk"]
        for found, wanted in pairs:
            torch.testing.assert_close(tuple(found), tuple(wanted), rtol=0, atol=0, equal_nan=True)


def test_gradients_and_errors_are_pytorchs():
    x = torch.tensor([[1.0, 3, 3, 2]], requires_grad=True)
    with samebits.reproducible(across="batches"):
        (x.topk(1).values.sum() + 2 * x.kthvalue(2).values.sum()).backward()
        assert torch.tensor(4.0).topk(1).values == 4 and x.topk(0).values.shape == (1, 0)
        with pytest.raises(RuntimeError, match="out of range"):
            x.topk(5)
        with pytest.raises(IndexError):
            x.sort(2)
    assert x.grad.tolist() == [[0, 1, 0, 2]]
