import re
import sys

import pytest
import torch

import samebits
from samebits import catalog
from samebits.errors import SamebitsError
from samebits.ops._core.draws import RandomDraw
from samebits.ops._core.samples import samples, timed
from samebits.tools.bench import batches, hardware, models, targets
from samebits.tools.bench.ordinary.programs import PROGRAMS
from samebits.tools.bench.workload import build
from samebits.values.contents import contents_of
from tests.harness import same_bytes

SMALL = RandomDraw(device=torch.device("cpu"), scale=0.001)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*in beta")


def package_for(target):
    if target.area == "hardware":
        packages = {"resnet18|vit": "torchvision", "bert|gpt2|llama": "transformers", "gat|gcn": "torch_geometric"}
        return next((package for names, package in packages.items() if re.search(names, target.workload)), None)
    if target.workload.startswith("pyg"):
        return "torch_geometric"
    if target.workload.startswith("timm"):
        return "timm"
    if target.workload.startswith(("hf ", "llama ", "cpu embeddings")):
        return "transformers"
    return "torchvision" if re.search("torchvision|roi_|deform", target.workload) else None


def test_targets_and_builders_match():
    whole = [*models.WORKLOADS, *PROGRAMS, *batches.PROGRAMS, *hardware.WORKLOADS]
    assert sorted([*whole, *(x.name for x in samples(timed))]) == sorted(x.workload for x in targets.load())
    assert all(x.name in [cost.workload for cost in catalog.find(x.op)[0].costs] for x in samples(timed))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "target",
    [x for x in targets.load() if x.area not in ("ordinary", "batches", "hardware")],
    ids=lambda target: target.workload,
)
def test_workload_yields_values_and_keeps_no_state(target):
    if package := package_for(target):
        pytest.importorskip(package)
    if target.workload.startswith("flex"):
        pytest.skip("flex_attention has no backward on the CPU")
    call = build(target.workload, SMALL)
    # With several threads, PyTorch's max_unpool races on the CPU too.
    with samebits.reproducible(deterministic=False, threads=1):
        first, second = (contents_of(call()).clone().tensors for _ in range(2))
    assert any(tensor.any() for tensor in first.values())
    assert all(tensor.isfinite().all() for tensor in first.values())
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-2)
    assert target.workload in models.WORKLOADS or call.least_bytes > sum(tensor.nbytes for tensor in first.values())


@pytest.mark.parametrize("target", list(filter(package_for, targets.load())), ids=lambda target: target.workload)
def test_a_missing_package_is_named(target, monkeypatch):
    monkeypatch.setitem(sys.modules, package_for(target), None)
    with pytest.raises(SamebitsError, match=f"pip install {package_for(target).replace('_', '-')}$"):
        build(target.workload, SMALL)


def test_inputs_are_seeded():
    first, second = (build("csr mv zipf", SMALL)() for _ in range(2))
    assert same_bytes(first, second)


def test_least_bytes_count_an_expanded_index_once():
    wanted = 2000 * 8 + 2000 * 128 * 4 + 100 * 128 * 4
    assert build("index_add 2Mx128->100k", SMALL).least_bytes == wanted
    assert build("scatter_add expanded 2Mx128->100k", SMALL).least_bytes == wanted


@pytest.mark.parametrize(("skewed", "share"), [(False, 0), (True, 0.06)])
def test_index_laws(skewed, share):
    torch.manual_seed(0)
    index = SMALL.index(200_000, size=100_000, skewed=skewed)
    assert index.min() >= 0
    assert 99_000 < index.max() < 100_000
    assert (index == 0).double().mean() == pytest.approx(share, abs=0.003)


def test_a_whole_name_picks_one_and_a_part_picks_many():
    assert len(targets.select(["index_add 2Mx128->100k"])) == 1
    assert len(targets.select(["INDEX_ADD 2mx128"])) == 3
    assert {target.area for target in targets.select(["zipf"], ["sparse"])} == {"sparse"}
