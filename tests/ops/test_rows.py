"""Across batches, each op gives a row the same bits in any batch, with any padding, strides and threads."""

import pytest
import torch

from samebits.ops._core.calls import Axis, forward
from samebits.ops._core.draws import Draw
from samebits.ops._core.samples import by_row
from samebits.tools.probe.survey.rows import differences
from tests.harness import DEVICES, overridden
from tests.samples import available, family, label, path

BY_ROW = available(by_row)
each_device = pytest.mark.parametrize("device", DEVICES)


@each_device
@pytest.mark.parametrize("sample", BY_ROW, ids=label)
def test_nothing_moves_a_row(sample, device):
    call = sample(Draw(sample.name, device))
    assert call.rows or call.padded
    with overridden(across=sample.across) as ran:
        assert differences(call) == []
    if (family(sample), sample.across, device) == ("pointwise", "batches", "cuda"):
        return  # PyTorch's own kernels serve
    assert ran[sample.op] and (device == "cpu" or ran[path(sample)])


@each_device
@pytest.mark.parametrize("name", sorted({family(sample) for sample in BY_ROW}))
def test_the_default_level_moves_one(name, device):
    if (name, device) == ("pointwise", "cuda"):
        pytest.skip("only the CPU's elementwise kernels depend on position")
    if (name, device) == ("sampling", "cuda"):
        pytest.skip("a GPU changes its kernel only past 2**31 elements")
    with overridden(across="runs"):
        assert any(differences(sample(Draw(sample.name, device))) for sample in BY_ROW if family(sample) == name)


def test_each_change_is_seen():
    def found(fn, **axes):
        return differences(forward(fn, Draw("planted").values(6, 5), **axes))

    assert found(torch.neg, rows=Axis((0,), 0), padded=Axis((1,), 1)) == []
    assert found(lambda x: x + (len(x) == 1), rows=Axis((0,), 0)) == ["first row", "last row"]
    assert found(lambda x: x[:, 0], padded=Axis((1,), None)) == [
        f"padded by {n}" for n in ("1 and 0", "70 and 0", "259 and 5")
    ]
    assert found(lambda x: x + x.storage_offset()) == ["misaligned"]
    assert found(lambda x: x + x.stride(0)) == ["other strides"]
    assert found(lambda x: x + x.requires_grad) == ["with gradients"]
    assert found(lambda x: x + torch.get_num_threads()) == ["three threads"]
