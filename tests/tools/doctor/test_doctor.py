import json
import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import samebits
from samebits.formats.variables import PORTABLE
from samebits.mode import environment
from samebits.runtime import tf32
from samebits.runtime.flags import Flags
from samebits.tools.doctor import examination, experiments, golden, trainings
from tests.harness import counting


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in PORTABLE:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def no_experiments(monkeypatch):
    monkeypatch.setattr(examination, "EXPERIMENTS", {})


def values_of(found):
    return {each.name: each.values for each in found.experiments}


def test_an_untouched_machine_is_healthy_and_left_as_it_was(monkeypatch):
    # They run in other processes, and the test of the command covers them.
    monkeypatch.delitem(examination.EXPERIMENTS, "whole trainings")

    def everything():
        state = torch.get_rng_state().tolist(), torch.get_num_threads()
        return state, Flags.current(), tf32.State.current(), dict(os.environ)

    # A custom op imports the compiler, which sets TORCHINDUCTOR_CACHE_DIR as it loads.
    import_module("torch._dynamo")
    before, found = everything(), samebits.doctor()
    assert everything() == before and found.verdict == "healthy", found
    values = values_of(found)
    assert values["x @ identity"]["ieee"] == values["[[1.0]] @ [[1.0001]]"]["tf32"] == 0
    assert 0 < values["convolution and float64"]["ieee"] < 1e-5
    assert values["summation order"]["distinct"] > 1 and values["thread count"]["sensitive"]
    assert values["index_add"]["with_mode"] == values["sparse mv"]["with_mode"] == 1
    assert found.fingerprint["pytorch_version"] == torch.__version__ and values["golden digests"] == {"mismatches": []}


@pytest.mark.gpu
def test_on_a_gpu_the_experiments_show_tf32_and_atomics():
    found = samebits.doctor()
    values = values_of(found)
    assert found.verdict == "healthy", found
    assert values["x @ identity"]["tf32"] > 1e-4 > values["x @ identity"]["ieee"]
    assert values["convolution and float64"]["as_set"] > 1e-4 > 10 * values["convolution and float64"]["ieee"]
    for name in ("index_add", "sparse mv"):
        assert values[name]["without_mode"] > values[name]["with_mode"] == 1 and values[name]["our_kernel_ran"]
    assert list(values["whole trainings"]["digests"].values())[:2] == [trainings.DIGESTS] * 2


def test_the_golden_calls_reach_each_mechanism_and_are_right():
    with counting() as ran:
        results = {name: call() for name, call in golden.calls(torch.device("cpu")).items()}
    assert {"index_add/segment", "scatter_add/fixed_point", "scatter/last_write"} <= set(ran)
    assert set(results) == set(golden.DIGESTS)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("index_add", "scatter_add", "scatter", "mv"):
            wide = lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x  # noqa: E731
            patch.setattr(
                samebits.ops, name, lambda *args, name=name, wide=wide: getattr(torch, name)(*map(wide, args))
            )
        for name, call in golden.calls(torch.device("cpu")).items():
            torch.testing.assert_close(results[name].double(), call(), rtol=1e-5, atol=1e-4)


def test_wrong_bits_and_failures_are_reported(monkeypatch):
    monkeypatch.setattr(examination, "EXPERIMENTS", {"broken": lambda device: 1 / 0})
    assert samebits.doctor().verdict == "inconclusive"
    examination.EXPERIMENTS["golden"] = experiments.golden_digests
    monkeypatch.setitem(golden.DIGESTS, "segment", "0" * 32)
    found = samebits.doctor()
    assert found.verdict == "unhealthy" and "other bits than on every other machine, in segment" in str(found)


def test_a_training_that_differs_is_named_with_its_device_and_a_gpu_may_take_one_process(monkeypatch):
    refused = set()

    def child(device, *names):
        if names and names not in refused:
            refused.add(names)
            raise samebits.SamebitsError("the GPU is busy")
        return trainings.DIGESTS | ({"transformer": "0"} if names else {})

    monkeypatch.setattr(examination, "EXPERIMENTS", {"whole trainings": experiments.whole_trainings})
    monkeypatch.setattr(trainings, "devices", lambda: {"the CPU": "cpu", "a GPU": "cuda:0"})
    monkeypatch.setattr(trainings, "_in_a_child", child)
    found = samebits.doctor()
    assert found.verdict == "unhealthy" and "promises, on a GPU in transformer." in str(found)
    assert "3 of 3 on the CPU, 2 of 3 on a GPU" in str(found)


@pytest.mark.usefixtures("no_experiments")
@pytest.mark.parametrize("rule", environment.RULES, ids=lambda rule: rule.name)
def test_it_objects_to_just_what_the_mode_refuses(monkeypatch, rule):
    monkeypatch.setenv(rule.name, rule.default or "1")
    assert samebits.doctor().verdict == "healthy"
    monkeypatch.setenv(rule.name, "2")
    if not rule.matters():
        # As NCCL's, in a lone process.
        with samebits.reproducible():
            assert [each.level for each in samebits.doctor().findings if each.name == rule.name] == ["warning"]
        return
    (finding,) = (each for each in samebits.doctor().findings if each.level == "error")
    with pytest.raises(samebits.SamebitsError) as refusal, samebits.reproducible():
        pass
    assert finding.name == rule.name and str(refusal.value) == f"{finding.problem} {finding.fix}"


@pytest.mark.usefixtures("no_experiments")
def test_notices_are_no_errors(monkeypatch):
    names = ["NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING"]
    for name in names:
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(torch, "__version__", "2.110.0")
    found = samebits.doctor()
    assert found.verdict == "healthy"
    assert [each.name for each in found.findings if each.level == "warning"] == [*names, "torch"]


@pytest.mark.thorough
def test_the_command_names_a_bad_setting_and_still_experiments():
    environ = os.environ | {"MAMBA_DETERMINISTIC": "0", "SECRET_TOKEN": "hunter2", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "samebits", "doctor", "--json"], env=environ, capture_output=True, text=True
    )
    found = json.loads(done.stdout)
    assert (done.returncode, found["findings"][0]["name"], len(found["experiments"])) == (1, "MAMBA_DETERMINISTIC", 10)
    assert found["experiments"][0]["values"]["digests"] == {"the CPU": trainings.DIGESTS}
    assert "hunter2" not in done.stdout and not done.stderr
