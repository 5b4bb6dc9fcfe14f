"""The sweep for batch dependence: a quick part of it, and that it finds what is planted."""

import csv

import pytest
import torch

pytest.importorskip("expecttest", reason="PyTorch's OpInfo database imports expecttest")

# One or two from each group of the catalog that computes, and what PyTorch makes of other ops.
QUICK = """
add addcmul amax cdist cumsum erf exp lerp linalg.cross logsumexp renorm sort tanh topk trapezoid
nn.functional.bilinear nn.functional.cosine_similarity nn.functional.hardswish nn.functional.interpolate.bicubic
nn.functional.avg_pool2d nn.functional.logsigmoid nn.functional.multi_margin_loss nn.functional.pairwise_distance
"""


@pytest.fixture
def sweep_batches(script):
    return script("sweep_batches")


def test_a_part_of_the_sweep_finds_nothing(sweep_batches, capsys):
    status = sweep_batches.main([*QUICK.split(), "--device", "cpu", "--dtypes", "float32", "--samples", "1"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (status, {row["op"]: row["batches"] for row in rows}) == (0, dict.fromkeys(QUICK.split(), "same"))
    assert any(row["default"].startswith("differs") for row in rows)


def test_an_unknown_op_is_an_error(sweep_batches, capsys):
    with pytest.raises(SystemExit):
        sweep_batches.main(["gelu"])
    assert "OpInfo has no gelu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("noise", "found"),
    [
        (lambda x: 0, set()),
        (lambda x: len(x) > 3, {"batch"}),
        (lambda x: x.storage_offset(), {"alignment"}),
        (lambda x: x.requires_grad, {"gradients"}),
        (lambda x: torch.get_num_threads() > 1, {"threads"}),
        (lambda x: x.stride(1) > 1, {"strides", "gaps"}),
    ],
)
def test_what_is_planted_is_found(sweep_batches, noise, found):
    def op(x):
        return x * (1 + torch.finfo(x.dtype).eps * noise(x))

    sample = (torch.linspace(1, 2, 15).view(3, 5),), {}
    with sweep_batches.threads(1):
        assert sweep_batches.has_rows(op, sample, [0])
        assert sweep_batches.differences(op, sample, [0]) == found


def test_a_dimension_that_an_op_mixes_holds_no_rows(sweep_batches):
    sample = (torch.linspace(1, 2, 15).view(3, 5),), {}
    assert [sweep_batches.has_rows(lambda x: x - x.mean(0), sample, [dim]) for dim in (0, 1)] == [False, True]
