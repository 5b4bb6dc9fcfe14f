"""`across="hardware"` in `--like`, `diff`, the callbacks, golden digests and the commands."""

import warnings
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import samebits
from samebits import catalog
from samebits.cli import main
from samebits.formats import report
from samebits.integrations import saving
from samebits.launcher import like
from samebits.testing.assertions import platform_key
from samebits.tools.probe.survey import machines
from samebits.tools.probe.survey.findings import judge_machines
from samebits.tools.probe.survey.rows import threads

ELSEWHERE = {"pytorch_version": "2.11.0", "cpu_model": "other", "device_name": "H200", "device_count": 1}


def test_like_lists_no_other_machine(tmp_path):
    with samebits.reproducible(across="hardware", run_dir=tmp_path):
        pass
    here = report.read(tmp_path) | {"launcher": True, "hash_seed": 0, "git_dirty": False, "device_count": 0}
    there = here | ELSEWHERE | {"packages": here["packages"] | {"torch": "2.11.0"}}
    assert like.settings(there).across == "hardware" and like.differences(there, here) == []
    assert [line.partition(":")[0] for line in like.differences(there | {"device_count": 8}, here)] == ["device_count"]
    for broken in ({"nondeterministic_ops": ["aten.linalg_qr"]}, {"across": "runs"}):
        assert any(line.startswith("device_name") for line in like.differences(there | broken, here))


@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
def test_diff_takes_no_machine_for_a_cause(tmp_path):
    @torch.library.custom_op("level_hardware::by_thread", mutates_args=())
    def by_thread(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, torch.get_num_threads())

    def cause(*runs):
        for name, (across, count) in zip("ab", runs, strict=True):
            path = tmp_path / f"{runs[0][0]}{runs[1][0]}" / name
            with samebits.reproducible(across=across, threads=count, warn_only=True), samebits.record(path):
                by_thread(torch.ones(3))
        return samebits.diff(path.with_name("a"), path).causes[0]

    assert cause(("runs", 1), ("runs", 2)).kind == "threads"
    found = cause(("hardware", 1), ("hardware", 2))
    assert found.kind == "kernel" and "must not matter" in found.summary and "warn_only" in found.advice
    assert 'across="hardware" in one run' in cause(("hardware", 1), ("runs", 2)).summary


@pytest.mark.parametrize(("across", "warned"), [("hardware", 1), ("batches", 4)])
def test_a_run_resumes_on_other_hardware_in_silence(across, warned):
    with samebits.reproducible(across=across), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        setup = saving.describe(torch.nn.Identity())
        other = {"the GPU": "other", "torch": "2.0", "the CPU thread count": 999, "samebits' numerics_version": 0}
        saving.check({"setup": setup | other, "obstacles": []}, setup)
    assert len(caught) == warned


def test_one_golden_digest_serves_every_machine():
    def keys(**options):
        with samebits.reproducible(**options), threads(1):
            here = platform_key()
            with threads(2), mock.patch.object(torch, "__version__", "2.0"):
                return {here, platform_key()}

    assert len(keys(across="hardware")) == 1
    assert len(keys(across="batches")) == len(keys(across="hardware", warn_only=True)) == 2


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("torch.mm", "Across hardware"),
        ("torch.where", "Safe: moves data"),
        ("torch.unique_consecutive", "integer dtypes"),
        ("aten.linalg_eig", "Refused: other linear algebra"),
        ("torch.kron", "no entry for 'torch.kron' across hardware"),
    ],
)
def test_the_catalog_describes_one_op(name, said):
    assert said in CliRunner().invoke(main, ["catalog", "--across", "hardware", name]).output


def test_the_catalog_lists_our_entries_and_every_group():
    listed = CliRunner().invoke(main, ["catalog", "--across", "hardware"]).output
    assert all(f"  {entry.name} " in listed for entry in catalog.entries("hardware"))
    assert all(group.why in listed for group in catalog.groups(None, "hardware"))
    with pytest.raises(samebits.SamebitsError, match="the levels that have groups"):
        catalog.groups(None, "runs")


def test_a_probe_compares_digests():
    found = machines.digests(catalog.find("sum", "hardware")[0], {"here": ("cpu", 1), "there": ("cpu", 2)})
    assert judge_machines(found.across_hardware, {"here": "a", "there": "b"}, bool(found.mechanisms))[0] == "agrees"
    assert judge_machines(found.across_hardware, {}, True)[0] == "not seen"
    assert judge_machines(found.across_hardware | {"the GPU": "0"}, {}, True)[0] == "disagrees"


@pytest.mark.thorough
def test_the_probe_command_takes_another_instruction_set():
    done = CliRunner().invoke(main, ["probe", "sum", "--across", "hardware", "--device", "cpu"])
    assert done.exit_code == 0 and "on 1 thread, 3 threads" in done.output
    assert ", no AVX" in done.output or torch.backends.cpu.get_cpu_capability() == "DEFAULT"
