"""`x[index] = number`, which the mode makes a fill where that is safe."""

import pytest
import torch

from tests.harness import DEVICES, assert_same_bits, overridden

REACHES_US = pytest.mark.skipif(torch.__version__ >= "2.16", reason="PyTorch makes it a fill before the mode sees it")
each_form = pytest.mark.parametrize("form", ["index_put_", pytest.param("assignment", marks=REACHES_US)])


@each_form
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "filled"),
    [(torch.float16, True), (torch.bool, True), (torch.float8_e4m3fn, False), (torch.uint16, False)],
)
def test_every_dtype_can_be_filled(dtype, filled, device, form):
    x, expected = torch.zeros(2, 4).to(device, dtype), torch.tensor([[0.0, 1, 0, 1]] * 2).to(dtype)
    index = torch.tensor([1, -1, 1], device=device)
    with overridden() as ran:
        if form == "assignment":
            x[:, index] = 1
        else:
            torch.ops.aten.index_put_(x, [None, index], torch.tensor(1).to(dtype))
    assert_same_bits(x.cpu().float(), expected.float())
    assert ran["index_put/fill"] == filled


@each_form
@pytest.mark.parametrize("device", DEVICES)
def test_an_index_inside_the_target_is_read_before_it_is_written(device, form):
    x = torch.tensor([2, 9, 3, 9], device=device)
    with overridden():
        if form == "assignment":
            x[x[::2]] = 0
        else:
            x.index_put_((x[::2],), torch.tensor(0))
    assert x.tolist() == [2, 9, 0, 0]
