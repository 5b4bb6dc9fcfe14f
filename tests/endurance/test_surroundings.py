"""The commands in a read-only folder, with spaces and non-ASCII letters in every path, in a C locale.

`tests/tools/check` runs a whole check in this locale. EVERY_COMMAND=1 adds the slow ones here.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from samebits.formats import report
from samebits.tools.diff.result import Cause, DiffResult

# Left alone, Python would turn a C locale into UTF-8.
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
NAME = "träin 模型.py"
SCRIPT = """\
import numpy as np, torch
lärm = np.random.default_rng().random()  # 噪声
print((torch.ones(2, 2) @ torch.full((2, 2), lärm)).sum().item())
"""


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "öut put").mkdir()
    return folder


@pytest.fixture
def command(tmp_path, out):
    # Permissions bind root only once it has given up its right to override them.
    unprivileged = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    if unprivileged and (not shutil.which("setpriv") or subprocess.run([*unprivileged, "true"]).returncode):
        pytest.skip("root can write anywhere, and setpriv can't change that here")
    (work := tmp_path / "wörk 作業").mkdir()
    (work / NAME).write_text(SCRIPT, "utf-8")
    work.chmod(0o555)

    def command(status, *words):
        argv = [*unprivileged, sys.executable, "-m", "samebits", *words]
        done = subprocess.run(argv, cwd=work, env=os.environ | ASCII | {"TMPDIR": str(out)}, capture_output=True)
        shown = (done.stdout + done.stderr).decode("ascii")
        assert done.returncode == status and "Traceback" not in shown, shown
        return shown

    yield command
    work.chmod(0o755)
    assert os.listdir(work) == [NAME]


def test_record_and_diff(command, out):
    command(0, "record", "-o", out / "ä", NAME)
    command(0, "record", "-o", out / "ö", NAME)
    assert "py:2 made a NumPy generator" in command(1, "diff", "--html", out / "é.html", out / "ä", out / "ö")
    assert "lärm = np" in (out / "é.html").read_text("utf-8")


@pytest.mark.thorough
def test_run_and_precision(command, out):
    first = command(0, "run", "--seed", "3", "--run-dir", out / "rün", NAME)
    assert report.read(out / "rün")["seed"] == 3
    assert json.loads(command(0, "precision", "--json", NAME).split("\n}\n")[0] + "}")["rows"][0]["line"] == 3
    if os.environ.get("EVERY_COMMAND"):
        assert command(0, "run", "--like", out / "rün", NAME).startswith(first)


@pytest.mark.parametrize(
    "words",
    [
        ("record", "-o", "é", NAME),
        ("check", "--keep", "é", NAME),
        ("check", "--html", "é", NAME),
        ("run", "--save-tuning", "é", NAME),
    ],
    ids=lambda words: " ".join(words[:2]),
)
def test_writing_there_is_refused_before_the_script_runs(command, words):
    assert "writable" in command(2, *words)


@pytest.mark.skipif(not os.environ.get("EVERY_COMMAND"), reason="takes a minute; set EVERY_COMMAND=1")
def test_the_slow_commands(command, out):
    assert "Confirmed" in command(1, "check", NAME)
    assert "writable" in command(2, "run", "--run-dir", "é", NAME)
    assert "HEALTHY" in command(0, "doctor")
    assert "cumprod" in command(0, "catalog", "--measure", "--runs", "2", "cumprod")
    assert "planted noise: seen" in command(0, "probe", "--runs", "2", "index_add")
    command(0, "bench", "--device", "cpu", "--scale", "0.01", "--budget", "0.01", "--csv", out / "é.csv", "(small)")
    assert "(small)" in (out / "é.csv").read_text("utf-8")


def test_the_reproducers_command_can_be_pasted():
    path = "/my files/it's/reproduce.py"
    cause = Cause(kind="kernel", file=None, line=None, op=None, step=0, rank=0, summary="", advice="", reproducer=path)
    (line,) = (
        x for x in str(DiffResult(verdict="different", summary="", causes=(cause,))).splitlines() if "Repro" in x
    )
    assert shlex.split(line) == ["Reproducer:", "python", path]
