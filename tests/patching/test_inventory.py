import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from samebits._patching import Patch
from samebits.cli import main
from samebits.tools.doctor.patches import as_text


def test_no_name_of_another_package_is_replaced_outside_the_inventory(tmp_path):
    script = Path(__file__).with_name("everything.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["glob.escape"], "make these through samebits._patching.Patcher"


def test_doctor_lists_every_owners_patches_and_leaves_none_behind(tmp_path, monkeypatch):
    # A release that has none of the names that the launcher needs.
    (tmp_path / "optuna.py").touch()
    monkeypatch.chdir(tmp_path)
    before = os.listdir
    done = CliRunner().invoke(main, ["doctor", "--patches", "--json", "--import", "optuna"])
    assert done.exit_code == 0 and os.listdir is before and os.listdir() == ["optuna.py"], done.output
    patches = [Patch(**fields) for fields in json.loads(done.output)["patches"]]
    assert {
        ("os.listdir", "launcher", "placed"),
        ("os.listdir", "recorder", "placed"),
        ("optuna.samplers", "launcher", "no place"),
        ("joblib.parallel.Parallel.__call__", "launcher", "waiting"),
        ("torch._C._set_deterministic_algorithms", "mode", "placed"),
        ("aten::max_unpool2d [CPU]", "mode", "placed"),
        ("torch.serialization._open_zipfile_writer_file.__init__", "sandbox", "placed"),
        ("aten::mm [CPU]", "audit", "placed"),
    } <= {(each.name, each.owner, each.state) for each in patches}
    assert "launcher: list directories in sorted order\n  placed    os.listdir\n" in as_text(patches)
