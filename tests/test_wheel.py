"""The wheel holds every file of the package, data included, and works with the checkout out of sight."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import samebits

build = pytest.importorskip("hatchling.build")
ROOT = Path(__file__).parents[1]


def test_child_processes_import_the_same_samebits(tmp_path):
    code = "import samebits; print(samebits.__file__)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == samebits.__file__


def test_the_wheel_is_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(site := tmp_path / "site")

    def files(top):
        found = (path for path in (top / "samebits").rglob("[!.]*") if path.is_file())
        return {path.relative_to(top) for path in found if "__pycache__" not in path.parts}

    assert files(site) == files(ROOT / "src")
    assert (site / "samebits.pth").read_text() == (ROOT / "src/samebits.pth").read_text()
    assert {".c", ".csv", ".html", ".toml", ".typed"} <= {path.suffix for path in files(site)}

    def python(*words):
        environ = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environ, capture_output=True, text=True)

    shown = python("-m", "samebits", "run", "--", sys.executable, "-c", "import samebits; print(samebits.__file__)")
    assert shown.stdout.startswith(str(site)), shown.stderr
    traces = (ROOT / "tests/formats/trace/samples" / name for name in ("v1_a", "v1_b"))
    assert python("-m", "samebits", "diff", "--html", "page.html", *traces).returncode == 1
    assert "default_rng" in (tmp_path / "page.html").read_text("utf-8")
