"""Stand-ins for the packages whose backward passes vary: their extensions need a GPU to build."""

import sys
from types import SimpleNamespace

import pytest

import samebits
from samebits._patching import imports
from samebits.errors import SamebitsWarning, UnsupportedError
from samebits.formats import report
from samebits.mode.compat import packages

CONV, MAMBA_2, MAMBA_1, FLASH = packages.HAZARDS


def loaded(hazard, version, monkeypatch):
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    monkeypatch.setitem(sys.modules, hazard.package, SimpleNamespace(__version__=version))
    module = SimpleNamespace(**{name: lambda *args: args for name in hazard.functions})
    packages.guard(hazard, module)
    return getattr(module, hazard.functions[-1])


@pytest.mark.parametrize(
    ("hazard", "version", "remedy"),
    [
        (CONV, "1.5.3.post1", "Upgrade causal_conv1d to 1.6.0"),
        (MAMBA_2, "2.2.6.post3", "Upgrade mamba_ssm to 2.3.0"),
        (MAMBA_1, "2.3.2", "selective_scan_ref"),
        (FLASH, "2.3.6", "Upgrade flash_attn to 2.4.1"),
        (FLASH, "2.9", "can't find its `deterministic`"),
    ],
)
def test_a_known_bad_backward_is_refused_by_name(hazard, version, remedy, monkeypatch):
    backward = loaded(hazard, version, monkeypatch)
    with samebits.reproducible(), pytest.raises(UnsupportedError, match=f"{hazard.package} {version}.*{remedy}"):
        backward(1, 2, 3)
    assert backward(1) == (1,)


@pytest.mark.parametrize(("hazard", "version"), [(CONV, "1.6"), (CONV, "1.10.0+cu13"), (MAMBA_2, "2.3.0")])
def test_a_fixed_release_runs(hazard, version, monkeypatch):
    with samebits.reproducible():
        assert loaded(hazard, version, monkeypatch)(1) == (1,)


def test_flash_attn_is_asked_for_its_deterministic_path(monkeypatch):
    backward = loaded(FLASH, "2.8.3", monkeypatch)
    with samebits.reproducible():
        assert backward("q", False, False, None, "rng") == ("q", False, True, None, "rng")
    assert backward(False, None, "rng") == (False, None, "rng")


def test_warn_only_lists_it(monkeypatch, tmp_path):
    with samebits.reproducible(warn_only=True, run_dir=tmp_path), pytest.warns(SamebitsWarning, match="causal_conv1d"):
        assert loaded(CONV, "1.4.0", monkeypatch)(1) == (1,)
    (listed,) = report.read(tmp_path)["nondeterministic_ops"]
    assert "causal_conv1d 1.4.0" in listed


def test_importing_it_under_the_mode_is_fine(monkeypatch, tmp_path):
    (tmp_path / f"{CONV.module}.py").write_text("causal_conv1d_fwd = causal_conv1d_bwd = lambda: 'ran'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, CONV.package, SimpleNamespace(__version__="1.5.2"))
    with samebits.reproducible():
        monkeypatch.setattr(imports, "_actions", dict(imports._actions))
        extension = __import__(CONV.module)
        del sys.modules[CONV.module]
        assert extension.causal_conv1d_fwd() == "ran"
        with pytest.raises(UnsupportedError):
            extension.causal_conv1d_bwd()
