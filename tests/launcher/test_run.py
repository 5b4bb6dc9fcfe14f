"""The launcher on scripts that never import torch."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
RUN = [sys.executable, "-m", "samebits", "run"]
PLAIN = [sys.executable]


def start(launcher, *arguments, cwd=None, **variables):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | variables
    return subprocess.run([*launcher, *arguments], capture_output=True, text=True, cwd=cwd, env=environ)


def output(launcher, *arguments, **options):
    done = start(launcher, *arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def code(text, *options, **variables):
    return output(RUN, *options, "--", sys.executable, "-c", text, **variables)


def flat(nest):
    return [x for item in nest for x in flat(item)] if isinstance(nest, list) else [nest]


@pytest.mark.parametrize("part", ["kinds", "threads", "commands", "fork", "spawn", "forkserver", "joblib"])
def test_unseeded_generators_repeat_and_are_all_distinct(part):
    if part == "joblib":
        pytest.importorskip("joblib")

    def draws(launcher, *options):
        return flat(json.loads(output(launcher, SCRIPTS / "generators.py", part, *options))[part])

    first = draws(RUN)
    assert draws(RUN, "--busy-library") == first and len(set(first)) == len(first)
    if part in ("kinds", "threads", "commands", "fork"):
        assert not set(first) & set(draws([*RUN, "--seed", "1"]))
        assert not set(draws(PLAIN)) & set(draws(PLAIN))


def test_a_tasks_streams_do_not_depend_on_how_its_worker_started():
    by_method = json.loads(output(RUN, SCRIPTS / "generators.py", "fork")) | json.loads(
        output(RUN, SCRIPTS / "generators.py", "spawn")
    )
    assert by_method["fork"][2:] == by_method["spawn"][2:]


def test_a_scripts_own_seeds_are_kept():
    text = """
import random, multiprocessing, numpy as np
random.seed(5), np.random.seed(5)
print(random.random(), np.random.rand(), random.Random(0).random(), np.random.default_rng(0).random())
def draw():
    return np.random.rand()
with multiprocessing.get_context("fork").Pool(1, np.random.seed, (6,)) as pool:
    print(pool.apply(draw))
"""
    assert code(text) == output(PLAIN, "-c", text)
    assert float(code("import random; print(random.random())", "--seed", "9")) == random.Random(9).random()


def test_what_must_be_random_stays_random():
    text = """
import os, random, secrets, tempfile, uuid
print(os.urandom(8).hex(), secrets.token_hex(8), random.SystemRandom().random(), uuid.uuid4(), tempfile.mktemp())
"""
    assert not set(code(text).split()) & set(code(text).split())


def test_the_hash_seed_is_fixed_or_kept():
    text = "print(list({str(i) for i in range(30)}))"
    assert output(PLAIN, "-c", text) != output(PLAIN, "-c", text)
    assert code(text) == code(text, PYTHONHASHSEED="random") == output(PLAIN, "-c", text, PYTHONHASHSEED="0")
    assert code(text, PYTHONHASHSEED="7") == output(PLAIN, "-c", text, PYTHONHASHSEED="7")


def test_every_route_lists_in_sorted_order(tmp_path):
    names = [f"{i:02}.txt" for i in range(40)]
    for name in random.Random(0).sample(names, len(names)):
        (tmp_path / name).touch()
    for route, found in json.loads(output(RUN, SCRIPTS / "listings.py", tmp_path)).items():
        assert found == names, route
    if os.listdir(tmp_path) == names:
        pytest.skip("this file system sorts by itself, so there is no control")
    assert names not in json.loads(output(PLAIN, SCRIPTS / "listings.py", tmp_path)).values()


@pytest.mark.parametrize("form", [["a dïr/show.py"], ["-m", "a dïr.show"]])
def test_the_script_sees_and_shows_what_it_would_without_us(tmp_path, form):
    (tmp_path / "a dïr").mkdir()
    (tmp_path / "a dïr" / "show.py").write_text("""
import builtins, sys
print(__name__, __file__, sys.argv, sys.path, builtins.customized, sys.modules["sitecustomize"].__file__)
print({"torch", "numpy"} & set(sys.modules))
raise ValueError("the script's own")
""")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])
    ours, plain = (
        start(launcher, *form, "--seed", "1", "--", "-m", "--help", cwd=tmp_path, PYTHONPATH=path)
        for launcher in ([*RUN, "--seed=3"], PLAIN)
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)
    assert "the script's own" in ours.stderr and "set()" in ours.stdout


def test_status_and_signals_are_the_scripts():
    assert start(RUN, "--", "sh", "-c", "exit 37").returncode == 37
    waits = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    with subprocess.Popen([*RUN, "--", sys.executable, "-c", waits], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_run_inside_a_run_is_its_own():
    text = "import random; print(random.random(), random.Random().random())"
    assert output(RUN, "--seed", "1", "--", *RUN, "--seed", "2", "--", *PLAIN, "-c", text) == code(text, "--seed", "2")


def test_a_mode_that_cannot_start_stops_the_script():
    done = start(RUN, "--", "env", "SAMEBITS_RUN={", sys.executable, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (2, "") and "the script was not run" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "Nothing to run"),
        (["missing.py"], {}, "no script 'missing.py'"),
        (["sh"], {}, "write `-- sh ...`"),
        (["--", "no-such-program"], {}, "no program 'no-such-program'"),
        (["--", sys.executable, "-X", "dev", "-uI", "x.py"], {}, "option -uI would keep the mode from starting"),
        (["--seed", "-1", "-m", "this"], {}, "seed must be from 0"),
        (["--like", "missing.json", "-m", "this"], {}, "Can't read missing.json as a report"),
        (["-m", "this"], {"MAMBA_DETERMINISTIC": "0"}, "MAMBA_DETERMINISTIC='0'"),
    ],
)
def test_mistakes_exit_2_with_a_message(tmp_path, arguments, variables, message):
    done = start(RUN, *arguments, cwd=tmp_path, **variables)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr and "Traceback" not in done.stderr


def test_a_program_given_as_a_script_is_refused_with_the_remedy():
    done = subprocess.run([sys.executable, "-m", "samebits", "run", sys.executable], capture_output=True, text=True)
    assert done.returncode == 2 and f"Write `-- {sys.executable} ...`" in done.stderr
