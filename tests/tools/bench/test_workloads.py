import pkgutil
import re
import sys
from importlib import import_module

import pytest
import torch

import samebits
from samebits.errors import SamebitsError
from samebits.tools.bench import areas, targets
from samebits.tools.bench.workload import Inputs, build
from samebits.values.contents import contents_of
from tests.harness import same_bytes

SMALL = Inputs(torch.device("cpu"), 0.001)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*in beta")


def named(name):
    (target,) = targets.select([name])
    return target


def package_for(target):
    if target.workload.startswith("pyg"):
        return "torch_geometric"
    if target.workload.startswith("hf "):
        return "transformers"
    return "torchvision" if re.search("torchvision|roi_|deform", target.workload) else None


def test_targets_and_builders_match():
    built = [
        (name, area.name)
        for area in pkgutil.iter_modules(areas.__path__)
        for name in import_module(f"{areas.__name__}.{area.name}").WORKLOADS
    ]
    assert sorted(built) == sorted((target.workload, target.area) for target in targets.load())


@pytest.mark.parametrize("target", targets.load(), ids=lambda target: target.workload)
def test_workload_yields_values_and_keeps_no_state(target):
    if package := package_for(target):
        pytest.importorskip(package)
    case = build(target, SMALL)
    arguments = [case.to_compile] if case.to_compile else []
    # With several threads, PyTorch's max_unpool races on the CPU too.
    with samebits.reproducible(deterministic=False, threads=1):
        first, second = (contents_of(case.call(*arguments)).clone().tensors for _ in range(2))
    assert any(tensor.any() for tensor in first.values())
    assert all(tensor.isfinite().all() for tensor in first.values())
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-2)
    whole_model = target.workload.startswith(("pyg", "torchvision", "hf "))
    assert whole_model or case.least_bytes > sum(tensor.nbytes for tensor in first.values())


@pytest.mark.parametrize("target", list(filter(package_for, targets.load())), ids=lambda target: target.workload)
def test_a_missing_package_is_named(target, monkeypatch):
    monkeypatch.setitem(sys.modules, package_for(target), None)
    with pytest.raises(SamebitsError, match=f"pip install {package_for(target).replace('_', '-')}$"):
        build(target, SMALL)


def test_inputs_are_seeded():
    first, second = (build(named("csr mv zipf"), SMALL).call() for _ in range(2))
    assert same_bytes(first, second)


def test_least_bytes_count_an_expanded_index_once():
    wanted = 2000 * 8 + 2000 * 128 * 4 + 100 * 128 * 4
    assert build(named("index_add 2Mx128->100k"), SMALL).least_bytes == wanted
    assert build(named("scatter_add expanded"), SMALL).least_bytes == wanted


@pytest.mark.parametrize(("law", "share"), [("uniform", 0), ("zipf", 0.06)])
def test_index_laws(law, share):
    torch.manual_seed(0)
    index = SMALL.index(200_000, 100_000, law)
    assert index.min() >= 0
    assert 99_000 < index.max() < 100_000
    assert (index == 0).double().mean() == pytest.approx(share, abs=0.003)


def test_a_whole_name_picks_one_and_a_part_picks_many():
    assert len(targets.select(["index_add 2Mx128->100k"])) == 1
    assert len(targets.select(["INDEX_ADD 2mx128"])) == 3
    assert {target.area for target in targets.select(["zipf"], ["sparse"])} == {"sparse"}
