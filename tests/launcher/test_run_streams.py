"""Seeds, shells and other people's libraries under the launcher, in processes that never import torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import samebits
from tests.launcher.test_run import PLAIN, RUN, code, output, start

SOURCE = Path(samebits.__file__).parents[1]
DRAW = "import random; print(random.random(), random.Random().random())"


def script(folder, text, name="main.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def distinct(*texts):
    words = " ".join(texts).split()
    return len(words) == len(set(words))


def test_each_round_of_a_sweep_draws_what_it_draws_alone_and_a_seed_replays_nothing(tmp_path):
    sweep = script(
        tmp_path,
        """
import random, sys, numpy as np
def seed_everything(seed):
    random.seed(seed)
for seed in sys.argv[1:]:
    seed_everything(int(seed))
    drawn = [np.random.rand(), np.random.default_rng().random()]
    seed_everything(0)  # for a fixed validation set
    print(*drawn, np.random.rand(), random.Random().random())
""",
    )
    rounds = output(RUN, sweep, "1", "2", "1").splitlines()
    assert distinct(*rounds) and rounds[1] == output(RUN, sweep, "2").strip()


def test_a_state_that_the_script_saved_or_seeded_replays():
    text = """
import random, numpy as np
state = np.random.get_state()
random.seed(1)
first = np.random.rand()
np.random.set_state(state)
random.seed(1)
print(first == np.random.rand())
"""
    assert code(text) == "True\n"


def test_a_seed_for_the_scripts_own_generator_counts_for_the_global_ones_that_are_unused(tmp_path):
    text = """
import os, pickle, random, numpy as np
seed = int(os.environ["SEED"])
for make in np.random.RandomState, np.random.default_rng, lambda seed: random.Random(seed << 20_000):
    if not os.fork():
        make(seed)
        print(random.random(), np.random.rand(), np.random.RandomState().rand(), flush=True)
        os._exit(0)
    assert not os.wait()[1]
first = np.random.rand()
np.random.RandomState(seed)
assert [first, np.random.rand()] == np.random.RandomState(0).rand(2).tolist()
assert pickle.loads(pickle.dumps(np.random.get_state)) is np.random.get_state
np.random.mtrand._rand.seed(seed)
random.seed(0)
assert np.random.rand() == np.random.RandomState(seed).rand()
"""
    first = code(text, SEED="1")
    assert len(first.split()) == 9 and first == code(text, SEED="1") and distinct(first, code(text, SEED="2"))
    recording = [sys.executable, "-m", "samebits", "record", "--reproducible", "-o", tmp_path]
    assert output(recording, "--", sys.executable, "-c", text, SEED="1") == first


def test_seeds_for_each_sample_take_bounded_memory_and_replay_nothing():
    text = """
import random
from samebits.mode.rng import streams
drawn = set()
for sample in range(9000):
    random.Random(sample % 4500)
    drawn.add(random.Random().random())
print(len(drawn), len(streams.process.counts) < 4500)
"""
    assert code(text) == "9000 True\n"


def test_a_pool_initializers_seed_counts_whichever_worker_runs_a_task(tmp_path):
    pools = script(
        tmp_path,
        """
import multiprocessing, os, random, sys, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def initialize():
    random.seed(int(sys.argv[1]) * 100 + multiprocessing.current_process()._identity[0])
def task(_):
    time.sleep(os.urandom(1)[0] / 20_000)
    return f"{random.random()} {random.Random().random()}"
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(3, initialize) as pool:
        print(*pool.map(task, range(9), 1))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), initialize) as executor:
        print(*executor.map(task, range(6)))
    with ThreadPoolExecutor(2, initializer=lambda: random.Random(int(sys.argv[1]))) as executor:
        print(*executor.map(lambda _: random.Random().random(), range(4)))
""",
    )
    first = output(RUN, pools, "1")
    assert first == output(RUN, pools, "1") and distinct(first, output(RUN, pools, "2"))


@pytest.mark.libraries
def test_joblibs_initializer_counts_too():
    text = """
import joblib, os, random
tasks = [joblib.delayed(lambda: random.random())()] * 3
print(*joblib.Parallel(2, initializer=lambda: random.seed(os.environ["SEED"]))(tasks))
"""
    assert distinct(code(text, SEED="1"), code(text, SEED="2"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says in which order a shell forked")
def test_a_shells_children_differ_and_repeat_however_they_are_timed(tmp_path):
    script(tmp_path, DRAW)
    sweep = script(
        tmp_path,
        f"""#!/bin/sh
mkdir "$1"
for i in 1 2; do {sys.executable} main.py --out "$1/$(date +%s%N)" --cache="$(mktemp -u)" > "$1/loop$i"; done
for i in 1 2 3; do {sys.executable} main.py > "$1/background$i" & done; wait
seq 3 | xargs -P 3 -I@ sh -c "{sys.executable} main.py same > $1/xargs@"
seq 2 | xargs -P 2 -I@ sh -c "sleep 0.0\\$((\\$\\$ * 7 % 10)); {sys.executable} main.py @ > $1/late@"
""",
        "sweep",
    )

    def results(name):
        output(RUN, sweep, name, cwd=tmp_path)
        return {path.name: path.read_text() for path in (tmp_path / name).iterdir()}

    first = results("first")
    assert len(first) == 10 and distinct(*first.values()) and results("second") == first


def test_a_restarted_loop_gives_the_replicates_that_are_left_their_own_streams(tmp_path):
    script(tmp_path, DRAW)
    loop = script(tmp_path, f"for i in $LEFT; do {sys.executable} main.py $i; done", "loop.sh")
    whole = output(RUN, loop, cwd=tmp_path, LEFT="1 2").splitlines()
    assert output(RUN, loop, cwd=tmp_path, LEFT="2").splitlines() == whole[1:]


def test_a_program_that_passes_the_command_on_changes_no_number():
    assert output(RUN, "--seed", "3", "--", "nice", *PLAIN, "-c", DRAW) == code(DRAW, "--seed", "3")


def test_siblings_stay_distinct_where_they_cannot_count_themselves(tmp_path):
    twice = f"for i in 1 2; do {sys.executable} -c '{DRAW}'; done"
    done = start(RUN, "--", "sh", "-c", twice, TMPDIR=str(script(tmp_path, "", "a file")))
    assert len(set(done.stdout.split())) == 4 and "Set TMPDIR" in done.stderr


def test_the_tasks_of_a_job_array_differ_and_repeat():
    tasks = [code(DRAW, SLURM_ARRAY_TASK_ID=number) for number in "010"]
    assert tasks[0] == tasks[2] and distinct(*tasks[:2], code(DRAW, SGE_TASK_ID="undefined"))


@pytest.fixture
def tracker(tmp_path):
    """An installed library that samebits doesn't know."""
    text = """
import random
from random import random as chance, uniform
def identities():
    return random.Random().random(), random.randrange(2**60), uniform(0, 1)
def crop():
    return random.random()
if __name__ == "__main__":
    print(*identities())
"""
    folder = script(tmp_path, text, "vendor/tracker.py").parent
    (folder / "tracker-1.0.dist-info").mkdir()
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def test_an_unknown_librarys_randomness_stays_random_and_shifts_nothing(tracker):
    text = f"""
import os, random, tracker
for _ in range(os.urandom(1)[0]):
    tracker.identities()
print(*tracker.identities())
{DRAW}
state = random.getstate()
image = tracker.crop()
random.setstate(state)
assert tracker.crop() == image
print(*tracker.identities(), flush=True)
if not os.fork():
    print(*tracker.identities(), flush=True)
    os._exit(0)
os.wait()
"""
    first, second = (code(text, **tracker).splitlines() for _ in range(2))
    assert first.pop(1) == second.pop(1) == code(DRAW).strip() and distinct(*first, *second)


def test_an_unknown_library_follows_the_scripts_own_seed_as_without_us(tracker):
    text = """
import copy, pickle, random, tracker
from unittest import mock
random.seed(3)
print(*tracker.identities()[1:], random.random(), pickle.loads(pickle.dumps(tracker.uniform))(0, 1))
print(copy.deepcopy(tracker.chance)(), tracker.chance(), copy.deepcopy(tracker.uniform)(0, 1))
with mock.patch("random.random", lambda: 7):
    print(tracker.crop())
print(tracker.crop(), type(random.random), repr(random))
"""
    assert code(text, **tracker) == output(PLAIN, "-c", text, **tracker)


def test_a_package_that_is_named_or_run_counts_as_the_users(tracker, tmp_path):
    text = "import tracker; print(*tracker.identities())"
    assert code(text, "--seed-package", "tracker", **tracker) == output(
        RUN, "--", *PLAIN, "-c", text, "-m", "tracker", **tracker
    )
    main = script(tmp_path, text)
    assert distinct(*(output(RUN, main, "-m", "tracker", **tracker) for _ in range(2))), "the script's own option"
    assert "not the import name" in start(RUN, "--seed-package", "scikit-learn", "-m", "this").stderr


def test_a_python_that_is_given_another_pythonpath_is_still_reached(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "_source.pth").write_text(str(SOURCE))
    script(tmp_path, "import builtins; builtins.customized = 'customized'", "sitecustomize.py")
    script(tmp_path, f"{DRAW}; print(customized)")
    train = script(
        tmp_path, "PYTHONPATH=. venv/bin/python main.py; PYTHONPATH=.:$PYTHONPATH venv/bin/python main.py", "t.sh"
    )

    def twice():
        return [output(RUN, train, cwd=tmp_path).splitlines() for _ in range(2)]

    assert distinct(*(lines[0] for lines in twice())), "without the installed file"
    shutil.copy(SOURCE / "samebits.pth", site)
    first, second = twice()
    assert first == second and first[1::2] == ["customized"] * 2
    untouched = "import sys; print('samebits' in sys.modules)"
    assert output([tmp_path / "venv/bin/python"], "-c", untouched) == "False\n"


def notebook(folder, *cells, language="python"):
    listed = [{"cell_type": "markdown", "source": "# Title"}]
    listed += [{"cell_type": "code", "source": cell.splitlines(True), "metadata": {}} for cell in cells]
    text = json.dumps({"cells": listed, "metadata": {"kernelspec": {"language": language}}, "nbformat": 4})
    return script(folder, text, "books/study.ipynb")


def test_a_notebook_runs_in_its_folder_and_names_the_line_that_fails(tmp_path):
    pytest.importorskip("IPython")
    path = notebook(
        tmp_path,
        f"%env SHOWN=1\nimport asyncio, os, helper\nawait asyncio.sleep(0)\n{DRAW}",
        "",
        "%%capture\nkept = os.path.basename(os.getcwd())",
        "\n\n%pwd\nraise ValueError(kept)",
        "print('ran on')",
    )
    script(path.parent, "", "helper.py")
    before = path.read_bytes()
    done = start(RUN, path, HOME=str(tmp_path / "home"))
    assert done.returncode == 1 and done.stdout.splitlines()[1:] == code(DRAW).splitlines()
    assert f'"{path}#cell5", line 4, in <module>\n    raise ValueError(kept)\nValueError: books' in done.stderr
    assert path.read_bytes() == before and not (tmp_path / "home").exists()


def test_files_that_cannot_be_run_are_refused(tmp_path):
    for path, message in [
        (script(tmp_path, "{", "cut.ipynb"), "as a notebook"),
        (notebook(tmp_path, language="R"), "runs only Python"),
        (script(tmp_path, "#!/no/such/zsh\n", "job.sbatch"), "needs '/no/such/zsh'"),
    ]:
        done = start(RUN, path)
        assert done.returncode == 2 and message in done.stderr
