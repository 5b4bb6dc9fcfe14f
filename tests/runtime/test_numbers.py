"""The number in `x * 2` gets back to PyTorch's kernel with its mark."""

from unittest import mock

import pytest
import torch

from samebits.errors import UnsupportedError
from samebits.runtime import numbers


@pytest.mark.parametrize("number", [True, 300, 2**63, 0.3, -0.0, 1j])
def test_a_wrapped_number_is_promoted_as_the_number_is(number):
    _, wrapped = numbers.with_wrapped(torch.ops.aten.mul.Tensor, (torch.ones(()), number))
    assert repr(wrapped.item()) == repr(number)
    for x in (torch.ones(shape, dtype=dtype) for shape in ((), (2,)) for dtype in (torch.int8, torch.bfloat16)):
        assert torch.result_type(x, wrapped) == torch.result_type(x, number)


@pytest.mark.parametrize("effect", [TypeError, lambda *_, out: torch.zeros((), dtype=torch.float64)])
def test_a_release_that_gives_no_marked_tensor_is_refused(effect):
    with mock.patch.object(torch, "mul", side_effect=effect), pytest.raises(UnsupportedError, match=r"x \* 2"):
        numbers._marked.__wrapped__()
