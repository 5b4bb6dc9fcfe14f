"""`samebits check` on real scripts. Each check starts several processes that import torch.

Those of `check` are started as a user's are, and those of `forked_check` are forks. Of the faults only `FRESH` gets the
former, unless pytest is given `--fresh-processes`.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from samebits.cli import main
from tests.endurance.test_surroundings import ASCII
from tests.recordings import lines_of
from tests.tools.check.forking import Forks

SCRIPTS = Path(__file__).parent / "scripts"
FAULTS, GPU_FAULTS = SCRIPTS / "faults.py", SCRIPTS / "gpu_faults.py"
CHECK = [sys.executable, "-m", "samebits", "check"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
# Its check rewrites the script, and reruns it under the launcher.
FRESH = "popped_set"
# For each kind, the fault that is checked again with the advice followed. diff/test_advice.py has the others.
FOLLOWS_ADVICE = {
    "unseeded": "unseeded_in_worker",
    "entropy": "system_random",
    "seed": "seed_from_the_clock",
    "clock": "jitter_from_the_clock",
    "shared_generator": "shared_generator",
    "hash_seed": "set_of_strings",
    "object_set": "set_of_objects",
    "listing": "listing",
    "completion_order": "completion_order",
    "uninitialised": "torch_empty",
    "threads": "threads",
    "workers": "workers",
    "control_flow": "branch",
    "leftover_file": "leftover",
}


@pytest.fixture
def temporary():
    """Not under tmp_path, which can be too long for the sockets of a loader's workers."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def check(tmp_path, temporary):
    def check(*words, **variables):
        environ = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | variables
        command = [*CHECK, "--json", *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, env=environ | {"TMPDIR": str(temporary)}, capture_output=True)
        assert done.stdout, done.stderr.decode()
        return answer(done.stdout, done.returncode) | {"terminal": done.stderr.decode()}

    return check


@pytest.fixture(scope="module")
def forks():
    with Forks() as forks:
        yield forks


@pytest.fixture
def forked_check(forks, monkeypatch, tmp_path, temporary):
    def check(*words):
        monkeypatch.chdir(tmp_path)
        done = forks.check("--json", *words, TMPDIR=str(temporary))
        assert done.stdout, done.stderr
        return answer(done.stdout, done.exit_code)

    return check


def answer(output, status):
    found = json.loads(output)
    assert status == ["identical", "different", "inconclusive"].index(found["verdict"])
    return found


def assert_cause(found, script, mark, kind, confirmed=True):
    cause = found["cause"]
    assert cause is not None, found
    assert (cause["kind"], cause["confirmed"], cause["file"]) == (kind, confirmed, str(script)), found
    assert cause["line"] in lines_of(mark, script), found


ROUNDS = """
import json, os, sys, torch
torch.manual_seed(0)
weight, x = torch.nn.Parameter(torch.randn(16, 16)), torch.randn(32, 16)
optimizer = torch.optim.SGD([weight], 0.1)
first = os.path.basename(json.loads(os.environ["SAMEBITS_RECORD"])["path"]) == "run1"
for step in range(4):
    y = x @ weight / 3**0.5 if first else x @ weight * 3**-0.5
    y = y * 1.5 if sys.argv[1:] and step == 3 and not first else y
    optimizer.zero_grad(), y.logsumexp(1).mean().backward(), optimizer.step()
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("words", "kind", "step", "status"), [((), "rounding", 0, 0), (("late",), "real", 3, 1)])
def test_allowing_rounding_takes_the_runs_to_their_end(forks, monkeypatch, tmp_path, words, kind, step, status):
    monkeypatch.chdir(tmp_path)
    Path("rounds.py").write_text(ROUNDS)
    done = forks.check("--json", "--allow-rounding", "--runs", "2", "--reproducible", "rounds.py", *words)
    found = json.loads(done.stdout)
    assert (found["verdict"], done.exit_code) == ("different", status), found
    assert (found["size"]["kind"], found["size"]["step"]) == (kind, step)


@pytest.mark.parametrize(
    ("fault", "options", "kind", "confirmed", "step", "rerun"),
    [
        ("unseeded_in_worker", "", "unseeded", True, 3, "identical"),
        ("two_unseeded", "--runs 2", "unseeded", True, 0, "identical"),
        ("late", "--runs 2 --level step", "unseeded", True, 40, "identical"),
        ("cached", "--runs 2", "unseeded", True, 0, "identical"),
        ("set_of_strings", "--runs 2", "hash_seed", True, 0, "identical"),
        ("popped_set", "--runs 2", "hash_seed", True, 0, "identical"),
        ("listing", "--runs 2 --vary listing", "listing", True, 0, "identical"),
        ("threads", "--runs 2 --vary threads", "threads", True, 0, "identical"),
        ("result_in_numpy", "", "unseeded", True, None, "identical"),
        ("result_only_printed", "", "unseeded", True, None, "identical"),
        ("beside_a_set_that_repeats", "--runs 2", "unseeded", True, 0, "identical"),
        ("leftover", "", "leftover_file", True, 0, None),
        ("branch", "", "control_flow", False, ..., "different"),
        ("set_in_a_library", "--runs 2", "hash_seed", True, 0, "identical"),
        # The launcher cures none of these, so they are checked under it, which also saves the rerun.
        ("seed_from_the_clock", "--reproducible", "seed", True, 0, None),
        ("jitter_from_the_clock", "--reproducible", "clock", True, 0, None),
        ("result_of_a_time_budget", "--reproducible", "control_flow", True, None, None),
        ("result_sized_by_the_clock", "--reproducible", "control_flow", True, None, None),
        ("system_random", "--reproducible", "entropy", True, 0, None),
        ("shared_generator", "--reproducible", "shared_generator", True, 0, None),
        ("set_of_objects", "--reproducible", "object_set", True, 0, None),
        ("completion_order", "--reproducible", "completion_order", True, 0, None),
        ("shared_list", "--reproducible", "completion_order", True, 0, None),
        ("numpy_empty", "--reproducible", "uninitialised", True, 0, None),
        ("torch_empty", "--reproducible", "uninitialised", True, 0, None),
        ("workers", "--reproducible --runs 2 --vary workers", "workers", True, 0, None),
        ("workers_copy_a_generator", "--reproducible --runs 2 --vary workers", "workers", True, 1, None),
        ("hidden_write", "--reproducible", "kernel", False, 0, None),
        ("changing_data", "--reproducible", "data", False, 0, None),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_each_cause_is_told_apart(check, forked_check, pytestconfig, fault, options, kind, confirmed, step, rerun):
    fresh = fault == FRESH or pytestconfig.getoption("--fresh-processes")
    found = (check if fresh else forked_check)(*options.split(), FAULTS, fault)
    assert_cause(found, FAULTS, fault, kind, confirmed)
    assert step in (..., found["cause"]["step"]) and (found["rerun"] and found["rerun"]["verdict"]) == rerun
    assert len(found["causes"]) == (2 if fault == "two_unseeded" else 1), found
    if fault in FOLLOWS_ADVICE.values():
        assert FOLLOWS_ADVICE[kind] == fault
        assert forked_check(*options.split(), "--runs", "2", FAULTS, fault, "fixed")["verdict"] == "identical"


def test_three_causes_are_found_in_order_within_12_runs(forked_check, temporary):
    found = forked_check("--keep", temporary / "kept", FAULTS, "three_causes")
    named = [(cause["kind"], cause["line"], cause["confirmed"]) for cause in found["causes"]]
    lines = lines_of("three_causes", FAULTS)
    assert named == [
        (kind, line, True) for kind, line in zip(("unseeded", "hash_seed", "unseeded"), lines, strict=True)
    ]
    assert found["cause"] == found["causes"][0] and found["rerun"]["verdict"] == "identical"
    assert len(list(temporary.glob("kept/*/run*"))) <= 12


def test_a_difference_that_stays_away_confirms_nothing(forked_check, tmp_path, temporary):
    """Forked runs keep what they write in the temporary folder, so it can play the part of a server."""
    (tmp_path / "once.py").write_text(f"""
import os, random, torch
bystander = random.Random().random()
first = not os.path.exists({str(temporary / "seen")!r})
os.makedirs({str(temporary / "seen")!r}, exist_ok=True)
torch.tensor(float(first)).item()
""")
    found = forked_check("once.py")
    assert found["verdict"] == "different" and [cause["kind"] for cause in found["causes"]] == ["data"]
    assert not found["cause"]["confirmed"] and found["rerun"]["verdict"] == "inconclusive"
    assert any("did not come back" in note for note in found["notes"])


LOGS = """
import datetime, json, logging, math, os, time, uuid, torch
folder = f"runs/{uuid.uuid4().hex}"
os.makedirs(folder)
logging.basicConfig(filename=f"{folder}/train.log", format="%(asctime)s %(message)s", level="INFO")
began, today = time.time(), datetime.datetime.now()
logging.info("loss %s", torch.ones(3).sum().item())
figures = {"root": math.sqrt(time.time() - began), "took": (datetime.datetime.now() - today).total_seconds()}
json.dump(figures, open("speed.json", "w"))
"""


def test_logs_that_differ_by_time_and_name_are_listed(forked_check, tmp_path):
    (tmp_path / "logs.py").write_text(LOGS)
    found = forked_check("--runs", "2", "logs.py")
    notes = " ".join(found["notes"])
    assert found["verdict"] == "identical" and "train.log" in notes and "replayed: values in speed.json" in notes, found


KEEPS = """
import os, sys, torch
step = torch.load("last.pt") if os.path.exists("last.pt") else 0
open("results.csv", "w").write(f"{torch.ones(2).sum().item()}")
torch.save(step + 1, "last.pt")
"""


def test_files_stay_as_they_were_and_are_kept_on_request(check, tmp_path):
    (tmp_path / "keeps.py").write_text(KEEPS)
    (tmp_path / "results.csv").write_text("100 rows")
    found = check("--runs", "2", "--keep", "kept", "keeps.py")
    assert (found["cause"]["kind"], found["cause"]["line"], found["cause"]["confirmed"]) == ("leftover_file", 3, True)
    assert (tmp_path / "results.csv").read_text() == "100 rows" and not (tmp_path / "last.pt").exists()
    assert {path.read_text() for path in tmp_path.glob("kept/*/run*/files/**/results.csv")} == {"2.0"}


def test_the_verdict_comes_at_once_and_outlives_an_interrupt(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nprint(torch.rand(4).sum())\n")
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*CHECK, "train.py"], cwd=tmp_path, preexec_fn=listen, stdout=subprocess.PIPE) as command:
        assert command.stdout.readline().startswith(b"DIFFERENT from step 0")
        command.send_signal(signal.SIGINT)
        assert b"Likely: train.py:2 drew from torch's global generator" in command.stdout.read()
    assert command.returncode == 130


@pytest.mark.thorough
def test_an_op_that_varies_is_replayed_and_gets_a_reproducer(check, tmp_path):
    found = check("--reproducible", "--html", "page.html", "--keep", "këpt 模型", FAULTS, "varying_op", **ASCII)
    assert_cause(found, FAULTS, "varying_op", "kernel")
    assert found["cause"]["op"] == "faults.shaky.default" and "50 distinct" in found["cause"]["evidence"][0]
    assert "shaky(x)" in (tmp_path / "page.html").read_text("utf-8")
    # As its comment says, the reproducer of an extension's op needs that extension.
    define = "import torch, runpy, time; torch.library.define('faults::shaky', '(Tensor x) -> Tensor'); "
    define += "torch.library.impl('faults::shaky', 'cpu', lambda x: x + time.time() % 1); "
    define += f"runpy.run_path({found['cause']['reproducer']!r})"
    done = subprocess.run([sys.executable, "-c", define], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "50 distinct outputs in 50 runs\n"), done.stderr


@pytest.mark.thorough
def test_ranks_of_torchrun_are_compared(check):
    found = check("--runs", "2", "--", *TORCHRUN, SCRIPTS / "ranks.py", "fixed")
    assert (found["verdict"], found["compared"]["ranks"], found["compared"]["steps"]) == ("identical", 2, 4), found


def test_a_fault_is_traced_to_its_rank(check, forked_check, pytestconfig):
    if pytestconfig.getoption("--fresh-processes"):
        found = check("--runs", "2", "--", *TORCHRUN, SCRIPTS / "ranks.py")
    else:
        found = forked_check("--runs", "2", SCRIPTS / "ranks.py")
    assert_cause(found, SCRIPTS / "ranks.py", "ranks", "unseeded")
    assert (found["cause"]["rank"], found["cause"]["step"]) == (1, 2)
    assert "reached rank 0 through c10d.allreduce_" in found["notes"][0]


def test_a_fault_is_traced_through_our_own_reduction(forked_check, tmp_path):
    found = forked_check("--runs=2", "--", sys.executable, SCRIPTS / "faulty_rank.py", tmp_path)
    assert found["verdict"] == "different"
    assert (found["cause"]["kind"], found["cause"]["rank"], found["cause"]["step"]) == ("unseeded", 1, 2)
    assert "reached rank 0 through samebits.distributed.all_reduce" in found["notes"][0]


@pytest.mark.thorough
def test_no_false_alarm_and_nothing_left_behind(check, temporary):
    found = check("--runs", "2", "--vary", "threads,workers", "--vary", "listing", SCRIPTS / "harmless.py")
    assert (found["verdict"], found["cause"], found["compared"]["steps"]) == ("identical", None, 8), found
    assert found["varied"] == ["workers", "listing", "hashseed"] and "threads" in found["not_varied"]
    assert not list(temporary.glob("samebits-check-*"))


def test_stopping_early_is_said(forked_check, temporary):
    found = forked_check("--runs", "2", "--stop-after", "40", "--keep", temporary / "kept", FAULTS, "late")
    assert found["verdict"] == "identical" and found["notes"] == ["The script was stopped after 40 steps."]
    assert len(list(temporary.glob("kept/*/run*/output.log"))) == 2


@pytest.mark.parametrize(
    ("code", "summary", "error"),
    [
        (
            "import torch; torch.ones(2).sum(); raise KeyError('no such key')",
            "run 1 exited with status 1",
            "no such key",
        ),
        ("import os; os.abort()", "run 1 was ended by signal 6", ""),
        ("print('hello')", "no PyTorch op was seen", ""),
    ],
)
def test_a_crash_or_no_op_is_inconclusive(check, tmp_path, code, summary, error):
    (tmp_path / "a script é.py").write_text(code)
    found = check("a script é.py", "--runs", "this is the script's")
    assert found["verdict"] == "inconclusive" and summary in found["summary"] and error in found["terminal"]
    assert "no such key" not in json.dumps(found | {"terminal": None})


STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if len(sys.argv) == 1:
    subprocess.Popen([sys.executable, __file__, "child"], start_new_session=True)
elif os.fork():
    sys.exit()
print("stuck here", flush=True)
# The sandbox would hide a file.
os.nice(1)
time.sleep(300)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_behind(tmp_path, ending):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*CHECK, "stubborn.py"], cwd=tmp_path, preexec_fn=listen, stderr=subprocess.PIPE) as command:
        started = []
        while len(started) < 2 and command.poll() is None:
            time.sleep(0.05)
            with suppress(psutil.Error):
                started = [each for each in psutil.Process(command.pid).children(True) if each.nice() > os.nice(0)]
        command.send_signal(ending)
        assert b"stuck here" in command.stderr.read()
    assert command.returncode == 130 and len(started) == 2
    assert not [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "weather", __file__], "can't vary 'weather'; choose from threads"),
        (["--runs", "1", __file__], "1 is not in the range"),
        (["--html", "no/such/page.html", __file__], "can't write 'no/such/page.html'"),
        (["missing.py"], "There is no script 'missing.py'"),
        ([], "Nothing to run"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(words, message):
    done = CliRunner().invoke(main, ["check", *words])
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "op", "entry", "rerun"),
    [
        ("graph", "aten.scatter_add_.default", "scatter_add", "identical"),
        ("sparse", "aten.mv.default", "sparse_mm", "identical"),
        ("raw_triton", "triton.add_up", None, "different"),
        ("compiled", "compiled.graph", None, "identical"),
    ],
)
def test_a_gpu_kernel_is_named(check, fault, op, entry, rerun):
    found = check(GPU_FAULTS, fault)
    assert_cause(found, GPU_FAULTS, fault, "kernel")
    cause = found["cause"]
    assert (cause["op"], cause["catalog"] and cause["catalog"]["name"], found["rerun"]["verdict"]) == (op, entry, rerun)
    if entry is not None:
        done = subprocess.run([sys.executable, "-I", cause["reproducer"]], capture_output=True, text=True)
        assert done.returncode == 1 and "distinct outputs in 50 runs" in done.stdout, done.stderr


@pytest.mark.gpu
def test_no_false_alarm_from_gpu_workspaces(check):
    found = check(GPU_FAULTS, "healthy")
    assert (found["verdict"], found["compared"]["steps"]) == ("identical", 4), found
