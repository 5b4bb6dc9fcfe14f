import os

import pytest


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder. Each file holds its own name."""
    work = tmp_path / "work"
    (work / "data/sub").mkdir(parents=True)
    (tmp_path / "folder").mkdir()
    (tmp_path / "outside.txt").write_text("outside")
    for name in ("results.csv", "ckpt", "mapped", "opened", "target", "mode", "twin", "data/a", "data/b", "data/sub/c"):
        (work / name).write_text(name)
        os.utime(work / name, (1e9, 1e9))
    (work / "link").symlink_to("target")
    (work / "other_twin").hardlink_to(work / "twin")
    monkeypatch.chdir(work)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("SAMEBITS_SANDBOX", raising=False)
    return work
