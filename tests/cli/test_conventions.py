import pytest
from click.testing import CliRunner

from samebits.cli import main
from samebits.errors import SettingError


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [(SettingError("bad"), 2, "Error: bad"), (KeyboardInterrupt(), 130, "Interrupted."), (KeyError(), 2, "Traceback")],
)
def test_no_error_exits_with_the_status_of_a_verdict(monkeypatch, error, status, words):
    def fail(*_):
        raise error

    monkeypatch.setattr("samebits.tools.bench.targets.select", fail)
    done = CliRunner().invoke(main, ["bench"])
    assert done.exit_code == status and words in done.stderr
