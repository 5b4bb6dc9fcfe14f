import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import samebits
from samebits.formats import golden

USERS_TESTS = """
import itertools, os, pytest, torch, samebits

calls = itertools.count()

@pytest.mark.reproducible(7, across="batches")
def test_steady():
    assert samebits.runtime.level.across() == "batches"
    assert samebits.is_enabled() and torch.initial_seed() == 7
    torch.rand(3).sum()

@pytest.mark.reproducible
def test_shaky():
    torch.ones(3) * next(calls)

@pytest.mark.reproducible
def test_empty():
    pass

@pytest.mark.parametrize("name", ["a/b", "A/b"])
def test_golden(same_bits, name):
    same_bits.assert_reproducible(torch.neg, torch.ones(2))
    same_bits.assert_golden([torch.arange(3), name == "a/b" or os.environ.get("CHANGE")])
"""


def run_pytest(folder, *words, **variables):
    command = [sys.executable, "-m", "pytest", "-p", "samebits.testing.plugin", "--strict-markers", "-v", *words]
    environ = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    shown = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True).stdout
    return dict(re.findall(r"::(\S+) (PASSED|FAILED|SKIPPED)", shown)), shown


def test_the_marker_and_golden_digests(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    outcomes, shown = run_pytest(tmp_path)
    assert list(outcomes.values()) == ["PASSED", "FAILED", "FAILED", "SKIPPED", "SKIPPED"], shown
    assert "test_user.py:14 got other values" in shown and "no PyTorch op was seen" in shown
    assert list(run_pytest(tmp_path, "-k", "golden", "--samebits-update")[0].values()) == ["PASSED"] * 2
    outcomes, shown = run_pytest(tmp_path, "-k", "golden", CHANGE="1")
    assert list(outcomes.values()) == ["PASSED", "FAILED"] and "If intended: --samebits-update" in shown


def test_the_plugin_imports_no_torch_until_it_is_used(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys\ndef test_it(): assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert run_pytest(tmp_path)[0] == {"test_it": "PASSED"}


def test_an_install_registers_the_plugin():
    if not any(metadata.distributions(name="samebits")):
        pytest.skip("samebits is not installed")
    assert metadata.entry_points(group="pytest11")["samebits"].value == "samebits.testing.plugin"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_storing_keeps_other_platforms_of_version_1(tmp_path, encoding):
    text = (Path(__file__).parent / "samples" / "golden_v1.json").read_text()
    (path := tmp_path / "t.json").write_text(text, encoding=encoding, newline="\r\n")
    golden.store(path, "here", "value", "abc")
    assert golden.read(path) == json.loads(text)["digests"] | {"here": {"value": "abc"}}


@pytest.mark.parametrize("text", ["<<<<<<< HEAD", "[]", '{"format": "samebits-golden", "format_version": 2}'])
def test_a_bad_file_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(samebits.SamebitsError, match="as golden digests"):
        golden.store(path, "here", "value", "abc")
    assert path.read_text() == text
