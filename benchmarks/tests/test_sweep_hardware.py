"""The sweep across hardware: a quick part of it, and that it finds what is planted."""

import csv
from types import SimpleNamespace

import pytest
import torch

import samebits

pytest.importorskip("expecttest", reason="PyTorch's OpInfo database imports expecttest")

# What the catalog lets through, what PyTorch makes of other ops, and derivatives of our own.
QUICK = "argmax clamp_min gather max.reduction_no_dim sum"


@pytest.fixture
def sweep(script):
    return script("sweep_hardware")


def test_a_part_of_the_sweep_finds_nothing(sweep):
    options = SimpleNamespace(samples=1, trace=False)
    rows = {
        name: sweep.sweep(name, "float32", options, lambda function, *args: function(*args), {})
        for name in (*QUICK.split(), "linalg.eig")
    }
    assert rows.pop("linalg.eig")[-2:] == ("refused", "aten.linalg_eig")
    assert {name: row[-2:] for name, row in rows.items()} == dict.fromkeys(QUICK.split(), ("portable", ""))
    assert any(row[2] == "differs" for row in rows.values())


@pytest.mark.parametrize(
    ("planted", "found"),
    [
        (lambda x: x.flip(0), set()),
        (lambda x: x.roll(torch.get_num_threads()), {"threads"}),
        (lambda x: x.roll(x.stride(1)), {"strides"}),
        (lambda x: x.roll(int(samebits.is_enabled())), {"wrong"}),
        (lambda x: x.floor() if x.is_cuda else x.trunc(), {"a GPU's ops (aten.floor.default for aten.trunc.default)"}),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available() or not torch.backends.cuda.is_built(), reason="traces a missing GPU")
def test_what_is_planted_is_found(sweep, planted, found):
    planted.full_name, samples = "planted", [((torch.linspace(1, 2, 15).view(3, 5),), {})]
    with sweep.threads(1):
        digests = sweep.digests(planted, samples, "hardware")
        assert sweep.faults(planted, samples, digests, "hardware", traced=True) == found


@pytest.mark.thorough
def test_another_process_gets_the_same_samples(sweep, capsys):
    status = sweep.main(["sigmoid", "--dtypes", "float32", "--samples", "2"])
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (status, row["compared"], row["hardware"]) == (0, "1", "portable")
