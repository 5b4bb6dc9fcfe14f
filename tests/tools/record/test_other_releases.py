import subprocess
import sys

SCRIPT = """
import sys, torch, samebits
vars(torch.jit).pop("save", None)
with samebits.record(sys.argv[1]):
    torch.ones(3).sum()
"""


def test_a_release_without_one_of_the_native_writers_is_recorded(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "trace"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any((tmp_path / "trace").iterdir())
