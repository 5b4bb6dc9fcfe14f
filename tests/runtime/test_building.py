"""Building libraries: the cache, its faults, builds in the background, and the tools' view of a build."""

import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from samebits.runtime import building
from samebits.runtime.building import Background, Build, BuildError


class Project:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "compiles"
        self.cache = folder / "cache" / "samebits" / f"built-{os.geteuid()}"
        self.spare = folder / "tmp" / f"samebits-built-{os.geteuid()}"
        self.build = Build(str(folder / "answer.c"))
        (folder / "tmp").mkdir()
        (folder / "answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
        (folder / "answer.h").write_text("#ifndef ANSWER\n#define ANSWER 1\n#endif\n")
        self.compiler("")

    def compiler(self, first):
        (self.folder / "cc").write_text(f'#!/bin/sh\necho >> {self.log}\n{first}\nexec cc "$@"\n')
        (self.folder / "cc").chmod(0o755)

    def compiles(self):
        return len(self.log.read_text()) if self.log.exists() else 0

    def load(self, **changes):
        return building.load(self.build._replace(**changes))


@pytest.fixture
def project(tmp_path, monkeypatch):
    for variable, name in (("XDG_CACHE_HOME", "cache"), ("TMPDIR", "tmp"), ("CC", "cc")):
        monkeypatch.setenv(variable, str(tmp_path / name))
    return Project(tmp_path)


def test_only_a_change_builds_again(project):
    assert (project.load().answer(), project.load().answer(), project.compiles()) == (1, 1, 1)
    assert project.load(flags=("-DANSWER=2",)).answer() == 2
    (project.folder / "answer.h").write_text('#include "made.h"')
    assert [project.load(generated=(("made.h", f"#define ANSWER {n}"),)).answer() for n in (3, 4)] == [3, 4]
    (project.folder / "answer.h").write_text("#define ANSWER 5")
    assert project.load().answer() == project.load(key=("another torch",)).answer() == 5
    project.compiler("# another release")
    assert (project.load().answer(), project.compiles()) == (5, 7)
    assert project.cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("file", ["*.so", "latest"])
def test_a_damaged_file_is_built_again(project, file):
    folder = Path(project.load()._name).parent
    (path,) = folder.glob(file)
    half = path.read_bytes()[: path.stat().st_size // 2]
    # Not in place, since this process has the library mapped.
    path.unlink()
    path.write_bytes(half + b"\xff")
    assert (project.load().answer(), project.load().answer(), project.compiles()) == (1, 1, 2)


@pytest.mark.parametrize("fault", ["not a folder", "open to others", "full"])
def test_a_cache_that_will_not_do_is_passed_over(project, fault):
    if fault == "not a folder":
        (project.folder / "cache").touch()
    elif fault == "full":
        project.compiler('case "$TMPDIR" in */cache/*) echo "No space left on device" >&2; exit 1;; esac')
    else:
        project.load()
        project.cache.chmod(0o777)
    library = project.load()
    assert library.answer() == 1 and Path(library._name).is_relative_to(project.spare)


def test_no_cache_is_needed(project):
    (project.folder / "cache").touch()
    project.spare.touch()
    assert project.load().answer() == 1
    assert Background(project.build).failure()


def test_errors_say_why(project, monkeypatch):
    with pytest.raises(BuildError, match="unknown_name"):
        project.load(flags=("-DANSWER=unknown_name",))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BuildError, match="no compiler 'no-such-compiler'; install"):
        project.load()


def test_several_may_build_at_once(project):
    project.compiler("sleep 0.3")
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda _: project.load().answer(), range(3))] == [1] * 3
    assert (project.load().answer(), project.compiles()) == (1, 3)


def eventually(test):
    deadline = time.monotonic() + 60
    while not (found := test()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


ASK = "import runpy, sys; b = runpy.run_path(sys.argv[1]); b['Background'](b['Build'](sys.argv[2])).start()"


def test_one_builder_works_in_the_background_and_outlasts_who_asked(project):
    gate = project.folder / "gate"
    project.compiler(f"while [ ! -e {gate} ]; do sleep 0.02; done")
    background, children = Background(project.build), psutil.Process().children()
    try:
        # This would not return while the builder held the pipes.
        asked = subprocess.run(
            [sys.executable, "-c", ASK, building.__file__, project.build.source], capture_output=True
        )
        assert (asked.returncode, asked.stdout, asked.stderr) == (0, b"", b"") and eventually(project.compiles)
        background.start()
        assert background.ready() is None and psutil.Process().children() == children
    finally:
        gate.touch()
    assert ctypes.CDLL(eventually(background.ready)).answer() == project.load().answer() == 1
    assert (project.compiles(), background.failure()) == (1, None)


def test_a_failed_build_in_the_background_is_not_tried_again(project):
    background = Background(project.build._replace(flags=("-DANSWER=unknown_name",)))
    background.start()
    assert "unknown_name" in eventually(background.failure)
    background.start()
    assert (project.compiles(), background.ready()) == (1, None)


SCRIPT = """
import random, subprocess, sys, tempfile, torch
from samebits.runtime.building import Build, load

def main():
    load(Build(sys.argv[1]))
    child = subprocess.check_output([sys.executable, "-c", "import random; print(random.random())"])
    print(child, random.Random().random(), torch.rand(1))

main()
"""


def test_a_cold_cache_moves_no_seed_and_shows_in_no_trace(project):
    (project.folder / "work").mkdir()
    (project.folder / "work" / "script.py").write_text(SCRIPT)

    def samebits(*words):
        command = [sys.executable, "-m", "samebits", *words]
        done = subprocess.run(command, cwd=project.folder / "work", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    cold, warm = (samebits("record", "--reproducible", "-o", name, "script.py", project.build.source) for name in "ab")
    assert cold == warm and project.compiles() == 1
    assert samebits("diff", "a", "b").startswith("IDENTICAL")
