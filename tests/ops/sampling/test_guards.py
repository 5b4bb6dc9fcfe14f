import pytest
import torch
import torch.nn.functional as F

import samebits
from tests.samples import gradients


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 300), (torch.float16, 3000)], ids=str)
@pytest.mark.parametrize("sizes", [(4,), (2, 2)], ids=["2-D", "3-D"])
def test_a_wide_image_in_16_bits_is_sampled_within_its_borders(dtype, width, sizes):
    torch.manual_seed(0)
    x = torch.randn(1, 2, *sizes, width).to(dtype)
    grid = (torch.rand(1, *sizes, 200, len(sizes) + 1) * 2.2 - 1.1).to(dtype)
    upstream = torch.randn(1, 2, *sizes, 200).to(dtype)

    def sample(x, grid):
        return F.grid_sample(x, grid, "bilinear", "border", False)

    exact = gradients(sample, upstream.double(), x.double(), grid.double())
    # Not the control's gradient, which would write past the image.
    inside = torch.cat([x, x])[:1]
    assert (sample(inside, grid) - exact[0]).abs().max() > 0.2
    with samebits.reproducible():
        found = gradients(sample, upstream, x, grid)
    for ours, expected in zip(found, exact, strict=True):
        assert ours.dtype == dtype
        assert (ours - expected).norm() < torch.finfo(dtype).eps * expected.norm()
