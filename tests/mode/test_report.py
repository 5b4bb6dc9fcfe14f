import json
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import samebits
from samebits.errors import FormatError
from samebits.formats import report, report_schema, variables
from samebits.launcher import like
from samebits.mode import environment, machine
from samebits.runtime import tf32, usage
from tests.harness import quickly

SAMPLE = Path(__file__).parent / "samples" / "report_v1.json"


def test_the_report_describes_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    monkeypatch.setenv("NCCL_PASSWORD", "a-secret")
    monkeypatch.setattr(usage, "_ran", usage.ran())
    usage._ran["earlier"] = 1
    folder = tmp_path / "new földer" / "run"
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), samebits.reproducible(42, threads=1, run_dir="new földer/run"):
        assert report.read(folder)["kernels"] == []
        monkeypatch.chdir(folder)
        usage._ran["during"] = 1
        torch.set_num_threads(3)
        raise ZeroDivisionError
    found = report.read(folder)
    assert os.listdir(folder) == ["reproducibility_report.json"]
    assert set(found) == set(report_schema.Fields.__struct_fields__) and "a-secret" not in json.dumps(found)
    assert (found["seed"], found["deterministic"], found["launcher"], found["kernels"]) == (42, True, False, ["during"])
    assert (found["at_start"]["threads"], found["threads"]) == (1, 3)
    assert (found["python_version"], found["pytorch_version"]) == (platform.python_version(), torch.__version__)
    assert found["packages"]["pytest"] == pytest.__version__ and found["environment"]["NCCL_ALGO"] == "Ring"
    assert found["cuda_available"] == torch.cuda.is_available()
    assert found["cudnn_version"] == torch.backends.cudnn.version()


def test_the_commit_is_that_of_the_scripts_repository(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text("")
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "a"]):
        subprocess.run([*git, *command], check=True)
    script.write_text("changed")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    monkeypatch.setenv("RANK", "3")
    with samebits.reproducible(run_dir=tmp_path):
        pass
    found = report.read(tmp_path / "reproducibility_report.rank3.json")
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (found["git_commit"], found["git_dirty"], found["rank"]) == (head, True, 3)


def test_an_unusable_run_dir_fails_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Choose a writable"), samebits.reproducible(run_dir=tmp_path / "file" / "x"):
        pytest.fail("entered")
    assert not samebits.is_enabled() and not torch.are_deterministic_algorithms_enabled()


def test_a_reader_never_sees_half_a_report(tmp_path):
    path, sample = tmp_path / "r.json", report.read(SAMPLE)
    report.write(path, sample)
    writer = threading.Thread(target=lambda: [report.write(path, sample) for _ in range(100)])
    writer.start()
    while writer.is_alive():
        assert report.read(path) == sample
    with pytest.raises(TypeError):
        report.write(path, sample | {"packages": object()})
    assert report.read(path) == sample and os.listdir(tmp_path) == ["r.json"]


def test_the_stored_sample_pins_the_format():
    sample = report.read(SAMPLE)
    assert (
        set(sample) == set(report_schema.Fields.__struct_fields__) and sample["format_version"] == report.FORMAT.version
    )
    assert set(sample["tf32"]) == set(tf32.settings())
    documented = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text()
    assert [name for name in sample if f"`{name}`" not in documented] == []


def test_absent_fields_read_as_documented():
    assert "tuning" not in SAMPLE.read_text()
    sample = report.read(SAMPLE)
    assert (sample["tuning_table"], sample["tuning_hash"], sample["triton_configs"]) == (None, None, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_editors_change_nothing(tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert report.read(tmp_path / "r.json") == report.read(SAMPLE)


def test_unknown_fields_are_ignored_at_every_level(tmp_path):
    later = json.loads(SAMPLE.read_text())
    for part in (later, later["at_start"]):
        for fields in (part, part["tf32"], part["environment"]):
            fields |= {"added_later": {"a": [1]}, "ADDED_LATER": "1"}
    (tmp_path / "r.json").write_text(json.dumps(later))
    assert report.read(tmp_path / "r.json") == report.read(SAMPLE)
    assert "later" not in repr(samebits.diff(SAMPLE, tmp_path / "r.json")).lower()
    assert like.differences(report.read(tmp_path / "r.json"), report.read(SAMPLE)) == []


def test_all_that_the_mode_records_is_known_to_the_reader():
    assert {rule.name for rule in environment.RULES} <= set(variables.PORTABLE)
    assert set(report_schema.TF32_FIELDS) == set(tf32.settings())


def edited(**fields):
    return json.dumps(json.loads(SAMPLE.read_text()) | fields).encode()


BAD = {
    "cut short or isn't JSON": lambda: SAMPLE.read_bytes()[:300],
    "isn't JSON": lambda: b'"' + b'\\"' * 1_000_000,
    "isn't UTF-8": lambda: b'{"a": "\xe9"}',
    'lacks "format"': lambda: b"[1]",
    "limit of 4 MiB": lambda: b" " * 5_000_000,
    "limit of 16 levels": lambda: b"[" * 3_000_000,
    "format_version is 2.*Upgrade": lambda: edited(format_version=2),
    "format_version is '1'.*undamaged": lambda: edited(format_version="1"),
    "seed is '7'; expected int": lambda: edited(seed="7"),
    "at_start.threads is missing": lambda: edited(at_start={}),
    r"kernels\[0\] is 3; expected str": lambda: edited(kernels=[3]),
    r"packages\['b'\] is None; expected str": lambda: edited(packages={"a": "1", "b": None}),
    r"environment.NCCL_ALGO is 'a\\x00'; expected str with no NUL": lambda: edited(environment={"NCCL_ALGO": "a\0"}),
    "reductions is 'fast'; expected 'exact' or 'native'": lambda: edited(reductions="fast"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_refused_quickly(tmp_path, message):
    (tmp_path / "r.json").write_bytes(BAD[message]())
    with quickly(), pytest.raises(FormatError, match=f"r.json.*{message}"):
        report.read(tmp_path / "r.json")


def test_packages_are_named_and_numbered_as_importlib_has_them(tmp_path, monkeypatch):
    files = {
        "a-1.dist-info/METADATA": "Metadata-Version: 2.1\r\nname: Some_Wheel\r\nVersion: 1.2+cpu\r\n\r\nVersion: 9\r\n",
        "b.egg-info/PKG-INFO": "Metadata-Version: 1.0\nVersion: 3\nName: an.egg\n",
        "c-4.egg-info": "Name: one-file\nVersion: 4\n",
        "d-5.dist-info/METADATA": "Name: unnumbered\n\nVersion: 5\n",
        "e-6.dist-info/RECORD": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert machine.packages()["packages"] == {"an-egg": "3", "one-file": "4", "some-wheel": "1.2+cpu"}
