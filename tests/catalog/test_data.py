"""The catalog against all that it describes."""

import csv
import pkgutil
import tomllib
from dataclasses import fields
from importlib import import_module

import pytest
import torch

from samebits import catalog
from samebits.catalog import lookup
from samebits.ops._core import registry
from samebits.ops._core.samples import any_shape, by_row, full_size, probed, samples, small
from samebits.tools.bench import targets
from tests.catalog import regenerate

ENTRIES = catalog.entries()
OURS = [entry for entry in ENTRIES if entry.owner == "samebits"]
BATCHES = catalog.entries("batches")
each_level = pytest.mark.parametrize("across", lookup.LEVELS)
ALIASES = {"F": "torch.nn.functional", "nn": "torch.nn", "Tensor": "torch.Tensor"}


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def need_package(entry):
    if entry.functions[0].startswith("torchvision"):
        pytest.importorskip("torchvision")


def overrides(across):
    return [row for row in registry.overrides() if row.level.name == across.upper()]


@each_level
def test_our_entries_are_the_ops_of_the_override_table(across):
    ours = [entry for entry in catalog.entries(across) if entry.owner == "samebits"]
    by_name = {entry.name for entry in ours if all(name.startswith("samebits.") for name in entry.reached_as)}
    assert {entry.name for entry in ours} - by_name == {row.name for row in overrides(across)}


@each_level
def test_every_overridden_schema_is_listed_by_its_entry(across):
    listed = {(entry.name, name) for entry in catalog.entries(across) for name in entry.reached_as}
    for row in overrides(across):
        library, _, name = row.schema.rpartition("::")
        assert (row.name, f"{library or 'aten'}.{name.split('.')[0].rstrip('_')}") in listed


def test_each_family_has_samples_of_its_own_entries_and_no_others():
    listed = []
    for path in (regenerate.ROOT / "src/samebits/ops").glob("*/catalog.toml"):
        tables, module = tomllib.loads(path.read_text()), import_module(f"samebits.ops.{path.parent.name}.samples")
        for across in ("batches", "hardware"):
            assert sorted(getattr(module, across.upper(), ())) == sorted(tables.pop(across, ()))
        assert sorted(getattr(module, "SAMPLES", ())) == sorted(tables)
        listed += tables
    assert sorted(listed) == sorted(entry.name for entry in ENTRIES) == sorted({x.op for x in samples(probed)})


@each_level
@pytest.mark.parametrize("use", [small, any_shape, probed, full_size, by_row])
def test_an_ops_samples_have_distinct_names(use, across):
    assert len({(sample.op, sample.name) for sample in samples(use, across)}) == len(samples(use, across))


@each(BATCHES)
def test_an_entry_across_batches_has_a_small_sample_and_one_by_row(entry):
    assert all(entry.name in {sample.op for sample in samples(use, "batches")} for use in (small, by_row))
    assert ("across_devices" in entry.promises) == ("across_releases" in entry.promises)


def test_no_key_is_misspelt():
    known = {field.name for field in fields(catalog.Entry)} - {"name", "across", "costs"} | {
        "sparse",
        "bench",
        "family",
    }
    assert {key for across in lookup.LEVELS for row in lookup.rows(across).values() for key in row} == known


@each(ENTRIES + BATCHES)
def test_entry_is_well_formed(entry):
    assert entry.by_default in ("varies", "repeats")
    assert (entry.owner, entry.under_mode) in {
        ("samebits", "repeats"),
        ("pytorch", "repeats"),
        ("none", "raises"),
        ("none", "varies"),
    }
    assert ("run_to_run" in entry.promises) == (entry.under_mode != "varies")
    assert entry.owner == "samebits" or len(entry.promises) <= 1
    assert all(text.endswith(".") and "|" not in text for text in (entry.why, entry.flag, entry.path))
    assert {cost.workload for cost in entry.costs} <= {target.workload for target in targets.load()}


@each(ENTRIES + BATCHES)
def test_names_exist_in_pytorch(entry):
    need_package(entry)
    for name in entry.functions:
        first, _, rest = name.partition(".")
        home, _, last = f"{ALIASES.get(first, first)}.{rest}".rpartition(".")
        assert callable(getattr(pkgutil.resolve_name(home), last)), name
    for name in entry.reached_as:
        library, op = name.split(".")
        assert hasattr(getattr(torch.ops, library), op) or hasattr(getattr(torch.ops, library), f"{op}_"), name


@each(OURS)
def test_our_entry_has_a_small_sample_and_a_benchmark_row(entry):
    assert entry.costs
    # Attention's bits are cuDNN's or Inductor's, and its own GPU tests check them.
    assert "attention" in entry.name or any(sample.op == entry.name for sample in samples(small))
    # The first promise gives its samples golden digests, which hold it to the second.
    assert ("across_devices" in entry.promises) == ("across_releases" in entry.promises)


def test_costs_are_the_measured_ones_and_no_others():
    lines = csv.DictReader(regenerate.RESULTS.read_text().splitlines())
    ours = [line for line in lines if line["variant"] == "samebits" and line["distinct"] == "1"]
    measured = {line["workload"]: float(line["ratio"]) for line in ours}
    for cost in (cost for entry in ENTRIES for cost in entry.costs):
        assert cost.ratio == measured.get(cost.workload), "run `python -m tests.catalog.regenerate`"
        assert (cost.measured_on is None) == (cost.ratio is None)


@pytest.mark.parametrize(
    "change", [{"scale": "0.01"}, {"device": "CPU (x86_64)"}, {"distinct": "2"}, {"ratio": ""}, {"variant": "flag"}]
)
def test_only_a_full_size_gpu_row_that_repeats_is_a_cost(change, tmp_path):
    good = {"workload": "a", "variant": "samebits", "ratio": "0.5", "distinct": "1", "scale": "1"}
    good |= {"device": "GPU", "torch": "2"}
    path = tmp_path / "ops.csv"
    path.write_text("\n".join(",".join(line) for line in (good, good.values(), (good | change).values())))
    assert regenerate.costs(path).splitlines()[1:] == ['a,0.5,"GPU, torch 2"']


def test_generated_files_are_current():
    assert regenerate.COSTS.read_text() == regenerate.costs(), "run `python -m tests.catalog.regenerate`"
    assert regenerate.PAGE.read_text() == regenerate.page(), "run `python -m tests.catalog.regenerate`"
