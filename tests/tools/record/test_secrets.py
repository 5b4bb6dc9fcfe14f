"""What users pass around holds no command-line value, string literal or comment."""

import json
import subprocess
import sys

import pytest

import samebits
from samebits.formats.trace import redacting
from samebits.tools.diff.diffing import compare_files
from samebits.tools.diff.page import page_of

SCRIPT = '''"""SECRET in a docstring."""
import os, sys, threading, numpy as np, torch, samebits
token = "SECRET-literal"  # SECRET-comment
torch.manual_seed(int(sys.argv[2]))
text = f"""{token}
SECRET on a line of its own"""; x = torch.from_numpy(np.random.default_rng().normal(size=4))
thread = threading.Thread(target=np.random.rand, name=token); thread.start(); thread.join()
samebits.mark_step({token: x, "text": text})
folder = sys.argv[1].partition("=")[2]
os.makedirs(folder, exist_ok=True)
torch.save({token: torch.rand(2, generator=torch.Generator().manual_seed(int(sys.argv[2])))}, f"{folder}/last.pt")
'''


def test_traces_pages_and_json_hold_no_secret(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for name in "ab":
        command = [sys.executable, "-m", "samebits", "record", "-o", name, "train.py", "--out=SECRET-argv", "91827364"]
        subprocess.run(command, cwd=tmp_path, check=True)
    result, comparison = compare_files(tmp_path / "a", tmp_path / "b")
    assert result.cause.line == 6 and "default_rng" in result.cause.source.text
    assert list(comparison.a.files) == [".../last.pt"]
    texts = [str(result), json.dumps(result.to_dict()), page_of(result, comparison)]
    for text in texts + [file.read_bytes().decode("latin-1") for file in (tmp_path / "a").glob("*.stream")]:
        assert "SECRET" not in text and "91827364" not in text


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        (["x = f(b'a', r\"b\")  # c"], ['x = f("...", "...")']),
        (["\tx = f'{a!r:>{b}} c' '#'"], ['\tx = "..." "..."']),
        (["f('''a", "b''', y)"], ['f("..."', ", y)"]),
        (["x = 'a \\", "b' + y"], ['x = "..."', " + y"]),
        (["x = 'never closed", "y"], ["x =", ""]),
    ],
)
def test_code_loses_its_strings_and_comments(lines, shown):
    assert redacting.code(lines) == shown


def test_an_excerpt_shows_nothing_that_may_lie_inside_a_string():
    lines = ["inside", 'end"""', "x = 'a'", 'y = """start', "inside"]
    assert redacting.excerpt(lines, 2) == ["", "", 'x = "..."', "", ""]


def test_a_version_1_trace_is_shown_without_its_strings():
    from tests.formats.trace.test_reading import SAMPLES

    context = samebits.diff(SAMPLES / "v1_a", SAMPLES / "v1_b").cause.source.context
    assert any("default_rng" in line for line in context) and not any("#" in line or "'" in line for line in context)
