"""`across=` in scopes, threads, child processes, reports, traces and commands."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import samebits
from samebits import SamebitsError
from samebits.cli import main
from samebits.formats import report
from samebits.launcher import command, handover, like
from samebits.runtime.level import across

TESTS = Path(__file__).parents[1]


def batches(**options):
    return samebits.reproducible(across="batches", **options)


def test_a_scope_keeps_the_enclosing_level_unless_it_names_one():
    with samebits.reproducible():
        assert across() == "runs"
        samebits.set_seed(1, across="batches")
        samebits.set_seed(2)
        with samebits.reproducible(3):
            assert across() == "batches"
        with samebits.reproducible(across="runs"):
            samebits.set_seed(4)
            assert across() == "runs"
        with samebits.reproducible(deterministic=False):
            assert across() is None
            with samebits.reproducible():
                assert across() == "batches"
        assert across() == "batches"
    assert across() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"across": "batch"}, "across is 'batch'; give"),
        ({"across": ["batches"]}, "give"),
        ({"across": "batches", "deterministic": False}, "deterministic=False turns off"),
    ],
)
def test_a_bad_level_changes_nothing(options, message):
    for enter in (samebits.reproducible, samebits.set_seed):
        with pytest.raises(SamebitsError, match=message):
            enter(0, **options)
    assert across() is None


@pytest.mark.parametrize("name", ["run", "record", "check", "probe", "bench"])
def test_commands_refuse_a_level_that_is_not_there(name):
    done = CliRunner().invoke(main, [name, "--across", "devices", "x"])
    assert done.exit_code == 2 and "across is 'devices'" in done.output


@pytest.mark.parametrize("words", [["run"], ["record", "-o", "trace"]])
def test_commands_hand_the_level_to_the_script(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(command, "become", side_effect=SystemExit(0)) as become:
        assert CliRunner().invoke(main, [*words, "--across", "batches", __file__]).exit_code == 0
    assert handover.Run.load(become.call_args.args[1][handover.RUN]).settings.across == "batches"


def test_a_generator_has_its_level_only_while_it_runs():
    @batches()
    def levels():
        yield across()
        yield across()

    with samebits.reproducible():
        assert [(inside, across()) for inside in levels()] == [("batches", "runs")] * 2


def test_no_thread_lowers_the_level_under_anothers_block():
    def level_in(**options):
        with samebits.reproducible(**options):
            return across()

    with ThreadPoolExecutor(1) as pool, batches():
        assert pool.submit(across).result() == pool.submit(level_in).result() == "batches"
        for options in ({"across": "runs"}, {"deterministic": False}):
            with pytest.raises(SamebitsError, match="lower the level of another thread"):
                pool.submit(level_in, **options).result()
        assert across() == "batches"


def test_a_block_keeps_its_level_when_an_older_one_ends_on_another_thread():
    entered, done = threading.Event(), threading.Event()

    def older():
        with samebits.reproducible():
            entered.set()
            done.wait(60)

    (thread := threading.Thread(target=older)).start()
    entered.wait(60)
    with batches():
        done.set()
        thread.join()
        assert across() == "batches"
    assert across() is None


def test_reports_hold_the_level_and_diff_and_like_read_it(tmp_path):
    with batches(run_dir=tmp_path / "a"):
        pass
    with samebits.reproducible(run_dir=tmp_path / "b"):
        pass
    with samebits.reproducible(run_dir=tmp_path / "raised"):
        samebits.set_seed(0, across="batches")
    old = report.read(TESTS / "mode/samples/report_v1.json")
    a, b, raised = (report.read(tmp_path / name) for name in ("a", "b", "raised"))
    levels = [(each["across"], like.settings(each).across) for each in (a, b, raised, old)]
    assert levels == [("batches", "batches"), ("runs", "runs"), ("batches", "runs"), ("runs", "runs")]
    assert ("across", "batches", "runs") in [
        (each.name, each.a, each.b) for each in samebits.diff(tmp_path / "a", tmp_path / "b").environment
    ]
    assert "across: was 'batches', is 'runs'" in like.differences(a, b)
    with pytest.raises(SamebitsError, match="across is 'devices'"):
        like.settings(a | {"at_start": a["at_start"] | {"across": "devices"}})


def step():
    model = torch.nn.Sequential(torch.nn.Linear(700, 50), torch.nn.LayerNorm(50), torch.nn.GELU())
    out = model(torch.randn(9, 700))
    out.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return out


def test_the_recorder_changes_no_bit_and_diff_names_the_level(tmp_path):
    outputs = {}
    for name, level in (("a", "batches"), ("again", "batches"), ("b", "runs")):
        with samebits.reproducible(across=level), samebits.record(tmp_path / name):
            outputs[name] = step()
    assert torch.equal(outputs["a"], batches()(step)())
    assert samebits.diff(tmp_path / "a", tmp_path / "again").verdict == "identical"
    found = samebits.diff(tmp_path / "a", tmp_path / "b")
    assert found.verdict == "different" and 'across="batches" in one run and across="runs"' in found.causes[0].summary


def test_the_precision_audit_measures_our_products_and_changes_no_bit():
    with batches(), samebits.audit_precision() as audit:
        out = step()
    assert torch.equal(out, batches()(step)())
    with batches(), samebits.audit_precision() as recurrent:
        torch.nn.LSTM(64, 8)(torch.randn(1, 64))
    assert {row.phase for row in audit.rows} == {"forward", "backward"}
    # PyTorch would use cuDNN, and no tensor cores for one row.
    assert [(row.kind, row.capable) for row in recurrent.rows] == [("matmul", True)] * len(recurrent.rows) != []


CHILDREN = """
import subprocess, sys
import torch, samebits
from samebits.runtime.level import across

def level(_):
    return across()

def in_a_worker(method):
    return next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=level, multiprocessing_context=method)))

if __name__ == "__main__" and across() is None:
    samebits.set_seed(42, across="batches")
    print(in_a_worker("fork"), in_a_worker("spawn"))
elif __name__ == "__main__":
    samebits.set_seed(42)
    print(across(), in_a_worker("fork"), flush=True)
    samebits.set_seed(42, across="runs")
    subprocess.run([sys.executable, "-c", "import torch, samebits.runtime.level as level; print(level.across())"])
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("launcher", "expected"), [("", "batches batches"), ("-m samebits run --across batches", "batches batches runs")]
)
def test_a_scripts_own_seed_keeps_the_level_and_its_children_get_the_one_in_force(tmp_path, launcher, expected):
    (script := tmp_path / "children.py").write_text(CHILDREN)
    done = subprocess.run([sys.executable, *launcher.split(), script], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == expected.split(), done.stderr
