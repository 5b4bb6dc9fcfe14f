import pytest
import torch

import samebits
from tests.harness import counting

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("value", [1, 0.3])
def test_complex_addcmul_does_not_depend_on_strides(value):
    torch.manual_seed(0)
    spread = [torch.randn(8192, dtype=torch.complex64, device="cuda")[::2] for _ in range(3)]
    dense = [x.contiguous() for x in spread]
    assert not torch.equal(torch.addcmul(*spread, value=value), torch.addcmul(*dense, value=value))
    with samebits.reproducible(across="batches"), counting() as ran:
        found = torch.addcmul(*spread, value=value)
        assert torch.equal(found, dense[0].clone().addcmul_(*dense[1:], value=value))
    assert ran["elementwise/apart"] == 2
    exact = torch.addcmul(*(x.cdouble() for x in dense), value=value)
    torch.testing.assert_close(found.cdouble(), exact, rtol=0, atol=1e-5)
