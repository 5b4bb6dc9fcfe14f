import io
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits
from samebits.cli import main
from tests import recordings
from tests.recordings import Training, line_of, recorded, shifted_at

REPORT = Path(__file__).parents[2] / "mode" / "samples" / "report_v1.json"


def test_identical_says_how_much_was_compared(tmp_path):
    found = samebits.diff(recorded(tmp_path / "a"), recorded(tmp_path / "b"))
    assert (found.verdict, found.cause, found.compared.steps, found.notes) == ("identical", None, 6, ())
    assert f"(6 steps, {found.compared.ops} ops)" in str(found) and found.compared.ops > 200
    with pytest.raises(TypeError, match="verdict"):
        bool(found)


def test_the_first_difference_is_named(tmp_path):
    found = samebits.diff(recorded(tmp_path / "a", shifted_at(3, 1.0)), recorded(tmp_path / "b", shifted_at(3, 2.0)))
    cause = found.cause
    assert (cause.kind, cause.step, cause.confirmed) == ("data", 3, False)
    assert (cause.file, cause.line) == (recordings.__file__, line_of("shifted", recordings.__file__))
    assert str(found).startswith("DIFFERENT from step 3: the data differs") and "Likely: " in str(found)


@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(0, 5)), min_size=2, max_size=2), st.none() | st.integers(0, 5))
def test_extra_ops_neither_hide_nor_make_a_difference(tmp_path, extras, fault):
    for side, steps in enumerate(extras):
        with samebits.record(tmp_path / str(side)):
            training = Training()
            training.model.eval()
            for number in range(6):
                # The same lines as the training runs, on other data.
                if number in steps:
                    with torch.no_grad():
                        training.model(training.data[30 + number]).sum().item()
                training.step(number, shifted_at(fault, float(side)))
    found = samebits.diff(tmp_path / "0", tmp_path / "1")
    assert (found.cause and found.cause.step) == fault
    if fault is None:
        assert found.verdict == "identical" and ("in one run only" in str(found)) == (extras[0] != extras[1])


def test_an_extra_evaluation_through_the_same_lines_is_no_difference(diff_of):
    def run(second):
        model = torch.nn.Linear(4, 1)
        optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 3, 4)
        for number in range(3):
            for x in [data[3]] * (second and number == 1) + [data[number]]:
                loss = model(x).sum()
            loss.backward()
            optimizer.step()

    assert diff_of(run).verdict == "identical"


def test_ops_against_steps(tmp_path):
    a, b = recorded(tmp_path / "a", shifted_at(9, 1.0)), recorded(tmp_path / "b", shifted_at(9, 1.0), level="step")
    assert "gradients and weights only" in str(samebits.diff(a, b)) and samebits.diff(a, b).verdict == "identical"
    found = samebits.diff(a, recorded(tmp_path / "c", shifted_at(2, 1.0), level="step"))
    assert found.first_difference.step == 2 and "--steps 2:3" in str(found)


@pytest.mark.parametrize("level", ["op", "step"])
def test_more_steps_are_a_difference(tmp_path, level):
    found = samebits.diff(recorded(tmp_path / "a", level=level), recorded(tmp_path / "b", count=8, level=level))
    assert (found.cause.kind, found.cause.step) == ("control_flow", 6) and "6 steps against 8" in found.summary


@pytest.mark.parametrize(
    "run",
    [
        lambda second: torch.ones(2).sin() if second else torch.ones(2).cos(),
        lambda second: [torch.ones(2).sum() for _ in range(2 + second)],
        lambda second: torch.zeros((2, 3) if second else (3, 2)),
        lambda second: torch.zeros(2) * (-1) ** second,
        lambda second: [torch.tensor([value]).item() for value in ([1, 2] if second else [2, 1])],
        lambda second: (lambda x: x.T if second else x)(torch.arange(4).view(2, 2)).tolist(),
        lambda second: torch.arange(4)[int(second) :: 2].numpy(),
        lambda second: torch.save(torch.arange(4)[int(second)], io.BytesIO()),
        lambda second: samebits.digest(np.full(3, second)),
        lambda second: torch.eye(3).roll(int(second), 0).to_sparse_csr() @ torch.ones(3),
    ],
)
def test_no_false_identical(diff_of, run):
    assert diff_of(run).verdict == "different"


def test_a_last_change_to_the_weights_in_one_run_is_a_difference(diff_of):
    def run(second):
        training = Training()
        training.step(0)
        if second:  # last change
            training.model[0].weight.data.clamp_(-0.1, 0.1)

    assert diff_of(run).cause.line == line_of("last change")


def test_a_write_behind_torchs_back_is_seen_in_a_result(diff_of):
    def run(second):
        x = torch.zeros(10_000)
        np.from_dlpack(x)[5] = second
        x.tolist()

    assert diff_of(run).verdict == "different"


def test_nothing_to_compare_is_inconclusive(diff_of):
    assert diff_of(lambda second: None).verdict == "inconclusive"
    assert diff_of(lambda second: torch.empty(5)).verdict == "inconclusive"


def test_unwritten_bytes_count_only_once_they_are_used(diff_of):
    def run(second, used):
        buffer = torch.empty(100)  # unwritten
        np.from_dlpack(buffer)[:] = second
        buffer[:50] = torch.nan
        buffer.clone()
        buffer[:used].nansum()

    assert diff_of(lambda second: run(second, 50)).verdict == "identical"
    cause = diff_of(lambda second: run(second, 51)).cause
    assert (cause.kind, cause.line) == ("uninitialised", line_of("unwritten"))


def test_a_branch_is_named(diff_of):
    def run(second):
        x = torch.ones(3)
        if second:  # fork
            x = x * 2
        x.sum()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("control_flow", line_of("fork"))


def test_another_part_of_a_tensor_is_not_blamed_on_a_hidden_kernel(diff_of):
    assert diff_of(lambda second: torch.randn(2, 3)[int(second)].sum()).cause.kind == "data"
    assert diff_of(lambda second: [torch.randn(3) for _ in range(2)][second].sum()).cause.kind == "data"

    def run(second):
        x = torch.randn(3)  # overwritten
        np.from_dlpack(x)[0] = second
        x.sum()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("kernel", line_of("overwritten"))


def test_an_extra_draw_is_named(diff_of):
    def run(second):
        for _ in range(second):
            torch.rand(1)  # extra draw
        torch.rand(5).sum()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("rng_state", line_of("extra draw"))


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (lambda number: torch.manual_seed(number), lambda: torch.rand(())),
        (lambda number: np.random.seed(number), lambda: np.random.rand()),
        (lambda number: globals().update(OWN=np.random.RandomState(number)), lambda: globals()["OWN"].rand()),
        (lambda number: random.seed(number), lambda: random.random()),
    ],
)
def test_different_seeds_are_named(diff_of, seed, draw):
    def run(second):
        seed(7 + second)
        torch.ones(2) * draw()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("seed", seed.__code__.co_firstlineno) and "7 in one run and 8" in cause.summary


def test_the_same_rows_in_another_order(diff_of):
    found = diff_of(lambda second: torch.tensor([[1, 2], [3, 4]][:: 1 - 2 * second]))
    assert found.cause.kind == "order"


def test_a_listing_in_another_order(diff_of, tmp_path, monkeypatch):
    from samebits.tools.record import hooks

    def run(second):
        hooks.session.plan = hooks.session.plan._replace(vary="listing" if second else None)
        names = os.listdir(Path(__file__).parents[2])  # listed
        torch.tensor([len(name) for name in names])

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("listing", line_of("listed"))


def test_thread_count_and_precision(diff_of):
    threads, x = torch.get_num_threads(), torch.randn(200_003, generator=torch.Generator().manual_seed(0))

    def run(second):
        torch.set_num_threads(1 + second)  # threads
        for part in range(10):
            x[part:].sum()

    try:
        found = diff_of(run)
    finally:
        torch.set_num_threads(threads)
    assert (found.cause.kind, found.cause.line, found.cause.op) == ("threads", line_of("threads"), "aten.sum.default")
    assert [(each.name, each.a, each.b) for each in found.environment] == [("threads", 1, 2)]


@pytest.mark.gpu
def test_tf32_is_named(diff_of):
    def run(second):
        torch.set_float32_matmul_precision("high" if second else "highest")  # precision
        torch.randn(512, 512, device="cuda") @ torch.randn(512, 512, device="cuda")

    try:
        cause = diff_of(run).cause
        assert diff_of(lambda second: run(True)).verdict == "identical"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (cause.kind, cause.line, cause.op) == ("tf32", line_of("precision"), "aten.mm.default")


@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize("new_process", [False, True])
@pytest.mark.parametrize("saves_rng", [False, True])
def test_a_checkpoint_with_no_rng_state(tmp_path, level, new_process, saves_rng):
    def first_half():
        training = Training()
        for number in range(3):
            training.step(number)
        return training, training.save(), torch.get_rng_state()

    with samebits.record(tmp_path / "whole", level=level):
        training, *_ = first_half()
        for number in range(3, 6):
            training.step(number)
    saved = first_half() if new_process else None
    with samebits.record(tmp_path / "resumed", level=level):
        _, checkpoint, rng = saved or first_half()
        training = Training()
        training.load(checkpoint)
        if saves_rng:
            torch.set_rng_state(rng)
        for number in range(3, 6):
            training.step(number)
    found = samebits.diff(tmp_path / "whole", tmp_path / "resumed")
    assert ("resumes after 3 steps" in str(found)) == new_process
    if saves_rng:
        assert (found.verdict, found.compared.steps) == ("identical", 3 if new_process else 6)
    else:
        assert (found.cause.kind, found.cause.step) == ("rng_state", 3)
        assert found.cause.line == line_of("checkpoint", recordings.__file__)


def test_two_reports(tmp_path):
    same = shutil.copy(REPORT, tmp_path / "same.json")
    changed = json.loads(REPORT.read_text()) | {"seed": 99, "timestamp_utc": "later"}
    changed["packages"]["numpy"] = "0.1"
    (tmp_path / "reproducibility_report.json").write_text(json.dumps(changed), encoding="utf-16")
    assert samebits.diff(REPORT, same).verdict == "identical"
    assert "Reports hold no results" in str(samebits.diff(REPORT, same))
    found = samebits.diff(REPORT, tmp_path)
    assert found.verdict == "different" and [each.name for each in found.environment] == ["seed", "package numpy"]


def test_the_command(tmp_path):
    a, b, c = (str(recorded(tmp_path / name, shifted_at(1, by))) for name, by in (("a", 1.0), ("b", 1.0), ("c", 2.0)))
    run = lambda *words: CliRunner().invoke(main, ["diff", *map(str, words)])  # noqa: E731
    assert run(a, b).exit_code == 0
    done = run("--json", a, c)
    assert done.exit_code == 1
    assert {"kind", "file", "line", "op", "step", "confirmed"} <= set(json.loads(done.stdout)["cause"])
    (tmp_path / "empty").mkdir()
    for other, message in (
        (a, "one and the same"),
        (tmp_path / "none", "There is no trace"),
        (tmp_path / "empty", "holds no trace"),
        (REPORT, "two of a kind"),
        (__file__, "not a samebits trace or report"),
    ):
        done = run("--json", a, other)
        assert (done.exit_code, done.stdout) == (2, "") and message in done.stderr
