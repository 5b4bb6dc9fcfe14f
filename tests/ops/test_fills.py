"""`x[index] = number`, which the mode makes a fill where that is safe.

The tests call `index_put_`, since from torch 2.16 the assignment is a fill before it reaches the mode.
"""

import pytest
import torch

from tests.harness import DEVICES, assert_same_bits, overridden


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "filled"),
    [(torch.float16, True), (torch.bool, True), (torch.float8_e4m3fn, False), (torch.uint16, False)],
)
def test_every_dtype_can_be_filled(dtype, filled, device):
    x, expected = torch.zeros(2, 4).to(device, dtype), torch.tensor([[0.0, 1, 0, 1]] * 2).to(dtype)
    with overridden() as ran:
        torch.ops.aten.index_put_(x, [None, torch.tensor([1, -1, 1], device=device)], torch.tensor(1).to(dtype))
    assert_same_bits(x.cpu().float(), expected.float())
    assert ran["index_put/fill"] == filled


@pytest.mark.parametrize("device", DEVICES)
def test_an_index_inside_the_target_is_read_before_it_is_written(device):
    x = torch.tensor([2, 9, 3, 9], device=device)
    with overridden():
        x.index_put_((x[::2],), torch.tensor(0))
    assert x.tolist() == [2, 9, 0, 0]
