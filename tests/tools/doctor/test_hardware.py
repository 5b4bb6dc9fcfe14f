"""What samebits does on GPUs that we don't have, and what the doctor says of them."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch

from samebits.ops._core import backend
from samebits.ops.moe import grouped
from samebits.runtime import cudnn
from samebits.tools.doctor import hardware

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    def become(capability, hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)

    for name in ("triton_fault", "before_ampere"):
        monkeypatch.setattr(backend, name, getattr(backend, name).__wrapped__)
    return become


@pytest.mark.parametrize(
    ("capability", "hip", "words"),
    [
        ((9, 0), None, []),
        ((7, 5), None, ["plain-torch paths", "not on sm_75"]),
        ((8, 6), None, ["not on sm_86"]),
        ((10, 3), None, ["tcgen05", "not on sm_103"]),
        ((9, 4), "7.0", ["ROCm"]),
    ],
)
def test_the_doctor_names_what_is_different_on_a_gpu(machine, monkeypatch, capability, hip, words):
    machine(capability, hip)
    monkeypatch.setattr(backend, "triton_fault", lambda device: None)
    monkeypatch.setattr(cudnn, "generation", lambda device: None)
    assert all(word in found.problem for word, found in zip(words, hardware._of_gpu(GPU), strict=True))


def test_the_doctor_names_missing_packages(machine, monkeypatch):
    machine((9, 0))
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    monkeypatch.setattr(cudnn, "generation", lambda device: 9)
    monkeypatch.setattr(cudnn, "frontend_release", lambda: None)
    triton, frontend = hardware._of_gpu(GPU)
    assert "Triton is not installed" in triton.fix and frontend.fix.endswith(cudnn.PACKAGE)


def test_each_thing_that_triton_needs_is_looked_for(machine, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    from samebits.ops._core.kernels import toolchain

    machine((9, 0))
    monkeypatch.setenv("CC", "my-cc")
    monkeypatch.setattr(toolchain.driver, "library", lambda: 1 / 0)
    assert "can't start (ZeroDivisionError" in backend.triton_fault(0)
    monkeypatch.setattr(toolchain.driver, "library", lambda: None)
    assert backend.triton_fault(0) is None

    # Only there does Triton launch our kernels.
    machine((9, 4), hip="7.0")
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: 1 / 0))
    knobs = SimpleNamespace(build=SimpleNamespace(impl=None), runtime=SimpleNamespace(interpret=False))
    monkeypatch.setattr(toolchain, "triton", SimpleNamespace(knobs=knobs, runtime=SimpleNamespace(driver=driver)))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    for name in ("PATH", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    assert "CC names 'my-cc'" in backend.triton_fault(0)
    monkeypatch.delenv("CC")
    assert "no C compiler" in backend.triton_fault(0)
    (tmp_path / "clang").touch(0o755)
    assert "no Python.h" in backend.triton_fault(0)
    (tmp_path / "Python.h").touch()
    assert "can't start (ZeroDivisionError" in backend.triton_fault(0)
    driver.active.get_current_target = lambda: None
    assert backend.triton_fault(0) is None


@pytest.mark.parametrize(("capability", "plain"), [((7, 5), True), ((8, 0), False)])
def test_the_grouped_kernel_needs_ampere(machine, monkeypatch, capability, plain):
    machine(capability)
    monkeypatch.setattr(backend, "has_kernels", lambda tensor: True)
    monkeypatch.setitem(backend._kernels, product := lambda *_: "plain", lambda *_: "kernel")
    x = SimpleNamespace(numel=lambda: 1, dtype=torch.float16, device=GPU, shape=(8, 8))
    assert (grouped._multiply(product, x, x, torch.ones(1)) == "plain") == plain
