import pytest

from tests.tools.replay.running import PRELOADED, Tools


@pytest.fixture(scope="session")
def forks():
    with Tools(*PRELOADED) as tools:
        yield tools


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    return work
