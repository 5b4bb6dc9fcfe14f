"""What counts towards "identical", and what is set aside."""

import bz2
import concurrent.futures as futures
import datetime
import json
import multiprocessing
import os
import pickle
import time
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import samebits
from samebits.tools.diff import alignment
from tests.recordings import Training, line_of, recorded


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def filled_by_numpy(second):
    out = torch.empty(8)
    out.numpy()[:] = second
    return out


@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize(
    "make",
    [
        lambda second: np.full(3, second),
        lambda second: 0.25 + second,
        lambda second: 3 + second,
        lambda second: ["cat", "dog"][second],
        lambda second: {["cat", "dog"][second]: 1},
        lambda second: {"took": time.time(), "score": 0.7 + second},
        lambda second: torch.full((9,), second, dtype=torch.uint8),
        filled_by_numpy,
    ],
)
@pytest.mark.parametrize("give", [lambda value: torch.save(value, "last.pt"), samebits.digest, samebits.mark_step])
def test_all_that_is_saved_or_given_counts(diff_of, level, make, give):
    assert diff_of(lambda second: give({"w": torch.ones(2), "more": make(second)}), level).verdict == "different"


def in_a_worker(function, *args):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return [pool.apply(function, args) for _ in range(3)]


def scripted(value):
    with samebits.tools.record.state.unwatched():
        layer = torch.nn.Linear(1, 3)
        layer.bias.data = torch.tensor(value)
        return torch.jit.script(layer)


def dump(value, path="out.json"):
    with open(path, "w") as file:
        json.dump(value, file)


@pytest.mark.parametrize(
    "write",
    [
        dump,
        lambda value: np.save("out.npy", value),
        lambda value: bz2.open("out.bz2", "wt").write(str(value)),  # noqa: SIM115
        lambda value: in_a_worker(np.save, "out.npy", value),
        lambda value: scripted(value).save("out.pt"),
        lambda value: np.savetxt("out.csv", [value]),
        lambda value: pickle.dump(value, open("out.pkl", "wb")),  # noqa: SIM115
    ],
)
def test_a_result_that_torch_never_saw_has_a_cause(diff_of, write):
    def run(seed):
        torch.ones(2).sum()
        write(np.random.default_rng(seed).random(3).tolist())  # drawn

    cause = diff_of(lambda second: run(None)).cause
    assert (cause.kind, cause.line) == ("unseeded", line_of("drawn"))
    assert diff_of(lambda second: run(0)).verdict == "identical"


@pytest.mark.parametrize("name", ["results.csv", "train.log"])
def test_of_a_file_that_runs_add_to_only_their_own_part_counts(diff_of, name):
    def run(score):
        with open(name, "a") as file:
            file.write(
                "seed,score\n" * (name.endswith(".csv") and not file.tell()) + f"{torch.ones(2).sum()},{score}\n"
            )

    assert diff_of(lambda second: run(0.5)).verdict == "identical"
    assert diff_of(lambda second: run(0.5 + second)).verdict == "different"


def test_a_cache_that_the_first_run_filled_is_listed(diff_of):
    def run(second):
        if not os.path.exists("data.npy"):
            np.save("data.npy", np.arange(3))
        torch.from_numpy(np.load("data.npy")).sum()

    found = diff_of(run)
    assert found.verdict == "identical" and "a download or a cache: data.npy" in str(found)
    assert diff_of(lambda second: (torch.ones(2), second and dump(1))).verdict == "different"


def large_array(second):
    array = np.empty(300_000)
    array[:] = 1 + second
    return torch.from_numpy(array)


@pytest.mark.parametrize("make", [large_array, lambda _: torch.tensor([time.time()], dtype=torch.float64) * 2])
def test_a_mark_sets_nothing_aside(diff_of, make):
    assert diff_of(lambda second: samebits.mark_step(make(second))).verdict == "different"


def test_where_a_link_points_is_a_result(diff_of):
    def run(folder, best):
        Path(folder).mkdir(exist_ok=True)
        torch.save(torch.ones(2), f"{folder}/last.pt")
        Path("best.pt").unlink(missing_ok=True)
        Path("best.pt").symlink_to(f"{folder}/epoch{best}.pt")

    assert diff_of(lambda second: run("run", 3 + second)).verdict == "different"
    assert diff_of(lambda second: run(f"run-{'ab'[second]}", 3)).verdict == "identical"


def test_times_in_files_are_listed(diff_of):
    def run(second):
        began = time.time()
        torch.save({"w": torch.ones(2), "at": time.time(), "day": str(datetime.datetime.now())}, "last.pt")  # stamped
        dump({"took": time.time() - began, "loss": 0.5})

    found = diff_of(run)
    assert found.verdict == "identical" and "out.json" in found.notes[0], str(found)
    assert any(note.startswith("Set aside") and f":{line_of('stamped')}" in note for note in found.notes)


def test_a_figure_that_may_be_a_time_is_inconclusive(diff_of):
    def run(second):
        began = time.time()
        dump({"loss": torch.ones(2).sum().item(), "root": (time.time() - began) ** 0.5})

    assert diff_of(run).verdict == "inconclusive"


def reused_name(second):
    t = time.time()
    t = 0.3 + second
    return torch.ones(4) * t


@pytest.mark.parametrize(
    "make",
    [
        reused_name,
        lambda second: torch.tensor([datetime.timedelta(days=0.3 + second).total_seconds()] * 100).log(),
        lambda second: torch.tensor([time.time(), 0.3 + second], dtype=torch.float64),
        lambda second: torch.tensor([time.time()], dtype=torch.float64) % 1,
        lambda second: torch.ones(2, dtype=torch.float64, requires_grad=True) * time.time() % 1,
    ],
)
def test_only_readings_of_the_clock_are_set_aside(diff_of, make):
    assert diff_of(lambda second: make(second).sum().item()).verdict == "different"


@pytest.mark.parametrize("level", ["op", "step"])
def test_a_duration_is_set_aside_and_listed(diff_of, level):
    def run(second):
        began = perf_counter()
        Training().step(0)
        torch.tensor(perf_counter() - began).item()  # logged

    found = diff_of(run, level)
    assert found.verdict == "identical" and f"test_verdicts.py:{line_of('logged')}" in str(found)


def best_checkpoint(training, number, chosen):
    if chosen:  # best_checkpoint
        torch.save(training.model.state_dict(), "out")


def average(training, number, chosen):
    if chosen:  # average
        training.data[39, :, :].lerp_(training.model[0].weight.detach()[:5], 0.5)
    if number == 3:
        save_file({"average": training.data[39]}, "out")


@pytest.mark.parametrize("after_step", [best_checkpoint, average])
def test_ops_of_one_run_that_reach_a_result_are_a_difference(diff_of, after_step):
    def run(second):
        training = Training()
        for number in range(4):
            training.step(number)
            after_step(training, number, number == 1 + second)

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("control_flow", line_of(after_step.__name__))


def test_checkpoints_that_a_later_one_replaces_are_none(diff_of):
    def run(second):
        training = Training()
        for number in range(4):
            training.step(number)
            best_checkpoint(training, number, number == 1 + second)
        torch.save(training.model.state_dict(), "out")

    assert diff_of(run).verdict == "identical"


@pytest.mark.parametrize("read", [lambda x: x.item(), float, str, "{:.9f}".format, np.asarray, lambda x: x.tolist()])
def test_step_level_covers_the_last_evaluation(diff_of, read):
    def run(second):
        training = Training()
        training.step(0)
        with torch.no_grad():
            read(training.model(training.data[1 + second]).mean())

    assert diff_of(run, "step").verdict == "different"


def work(value):
    return torch.full((3,), float(value)).exp().sum().item()


def pool_of_forks(values):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, values)


def executor_of_forks(values):
    with futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        list(pool.map(work, values))


@pytest.mark.parametrize("pool", [pool_of_forks, executor_of_forks, "older threads"])
def test_work_in_a_pool_is_compared(diff_of, pool):
    with futures.ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()

        def run(values):
            Training().step(0)
            pool(values) if callable(pool) else list(threads.map(work, values))

        assert diff_of(lambda second: run([1, 2, 3])).verdict == "identical"
        assert diff_of(lambda second: run([1, 2, 3 + second])).verdict == "different"
        assert diff_of(lambda second: run([1, 2, 3][second:])).verdict == "inconclusive"


def test_workers_out_of_reach_are_inconclusive(diff_of):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert diff_of(lambda second: (Training().step(0), pool.map(abs, [second]))).verdict == "inconclusive"


def test_a_cause_cannot_come_after_the_difference(diff_of):
    def run(second):
        torch.tensor(float(second))
        np.random.default_rng().random()
        torch.manual_seed(second)

    assert diff_of(run).cause.kind == "data"


def test_other_ops_inside_one_line_are_no_branch(diff_of):
    def run(second):
        activation = (torch.nn.Tanh, torch.nn.Sigmoid)[second]()
        for _ in range(2):
            activation(torch.ones(2))

    found = diff_of(run)
    assert (found.verdict, found.cause) == ("different", None)


def test_aligning_looks_at_each_event_a_few_times(tmp_path, monkeypatch):
    looks = []
    for name in ("_identity", "changes_of"):
        look = getattr(alignment, name)
        monkeypatch.setattr(alignment, name, lambda *events, look=look: looks.append(1) or look(*events))
    for run in (0, 1):
        with samebits.record(tmp_path / str(run)):
            for turn in range(400):
                x = torch.ones(turn + 1).sum()
                for _ in range((turn % 2 == run) * (1 + 2 * run)):
                    x.neg()
            x.item()
    assert samebits.diff(tmp_path / "0", tmp_path / "1").verdict == "identical"
    assert 400 < len(looks) < 400 * 12


def test_a_step_level_trace_matches_one_with_ops(tmp_path):
    logged = lambda x, number: x + x.sum().item()  # noqa: E731
    a, b = recorded(tmp_path / "a", logged), recorded(tmp_path / "b", logged, level="step")
    assert samebits.diff(a, b).verdict == "identical"
