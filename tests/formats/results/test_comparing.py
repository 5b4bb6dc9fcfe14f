import json
import random
import time
from datetime import datetime

import numpy as np
import pytest

from samebits.formats.results.comparing import compare_fields
from samebits.formats.results.evidence import Evidence
from samebits.formats.results.summary import summarise_text
from tests.formats.results.runs import alarms, compared, summaries


def timed(run, seed, steps):
    """Durations that the run has evidence of."""
    rng, now = random.Random(seed), 5000.0
    for _ in range(steps):
        run.evidence.read_clock("perf_counter", began := now + 0.001, "before")
        run.evidence.read_clock("perf_counter", now := began + rng.uniform(0.3, 0.4), "after")
        yield now - began


def log(run, seed, loss=1.0, word="train", order=1):
    run.evidence.names.add(pid := str(1000 + seed))
    lines = [
        f"{datetime.now():%Y-%m-%d %H:%M:%S,%f} [{pid}] {word} {step}, loss {loss / (step + 1):.4f}, "
        f"{took * 1e3:7.1f} ms, {64 / took:.0f} img/s\n"
        for step, took in enumerate(timed(run, seed, 20))
    ]
    run.file("log").write_text("".join(lines[::order]))


def test_a_log_that_differs_by_times_is_listed(tmp_path):
    (mismatch,) = compared(summaries(tmp_path, log, 1), summaries(tmp_path, log, 2))
    assert mismatch == ("log", "log", (), ("name", "time"))


@pytest.mark.parametrize("change", [(1.001,), (1.0, "test"), (1.0, "train", -1)], ids=["number", "word", "order"])
def test_all_else_in_a_log_counts(tmp_path, change):
    assert alarms(summaries(tmp_path, log, 1), summaries(tmp_path, log, 2, *change))


def test_a_field_is_not_set_aside_for_its_name(tmp_path):
    def write(run, seed, read_clock):
        took = next(timed(run, seed, 1)) if read_clock else random.Random(seed).uniform(0.3, 0.4)
        run.file("time.json").write_text(json.dumps({"elapsed_time": took}))

    runs = [summaries(tmp_path, write, seed, seed < 2) for seed in range(4)]
    assert not alarms(runs[0], runs[1])
    assert alarms(runs[2], runs[3]) and alarms(runs[0], runs[2]) and alarms(runs[2], runs[0])


def test_one_value_that_is_no_time_makes_its_column_count(tmp_path):
    def write(run, seed, last):
        np.save(run.file("a.npy"), [[step, took] for step, took in enumerate([*timed(run, seed, 30), *last])])

    assert not alarms(summaries(tmp_path, write, 1, []), summaries(tmp_path, write, 2, []))
    assert alarms(summaries(tmp_path, write, 1, [0.35]), summaries(tmp_path, write, 2, [0.36]))


def test_a_rounded_duration_and_its_rate_bear_each_other_out(tmp_path):
    def write(run, seed, rate):
        took = list(timed(run, seed, 100))[50]
        run.file().write_text(json.dumps({"runtime": round(took, 4), "rate": round(48 / took, 3) if rate else 0}))

    assert not alarms(*(summaries(tmp_path, write, seed, True) for seed in (1, 2)))
    assert alarms(*(summaries(tmp_path, write, seed, False) for seed in (1, 2)))


def test_equal_text_is_equal_though_a_time_in_it_falls_within_one_run():
    earlier = Evidence.load([Evidence().dump() | {"windows": dict.fromkeys(Evidence().dump()["windows"], (0, 1))}])
    now, text = Evidence(), f"1 train leaves at {datetime.now()}\n"
    assert compare_fields(summarise_text(text, now), summarise_text(text, earlier)) == ((), ())


def test_the_ids_in_a_picture_count_by_what_they_link(tmp_path):
    def write(run, a, b, used):
        run.file().write_text(f'<svg>\n<path id="m{a * 10}"/>\n<path id="m{b * 10}"/>\n<use href="#m{used * 10}"/>')

    first, same, other = (summaries(tmp_path, write, *ids) for ids in ("aba", "cdc", "cdd"))
    assert not compared(first, same) and alarms(first, other)


def files(run, contents):
    for path, text in contents.items():
        run.file(path).write_text(text)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"version_0/a": "1", "version_0/b": "2"}, {"version_1/a": "1", "version_1/b": "2"}),
        ({"cache-1f3a9c.x": "1", "cache-2e4b.x": "2"}, {"cache-0aa7.x": "2", "cache-ffe1.x": "1"}),
        ({"run_a1/w": "1", "log": "saved run_a1/w"}, {"run_b2/w": "1", "log": "saved run_b2/w"}),
        ({"c-0123abcd.x": '{"id": "0123abcd"}'}, {"c-4567abcd.x": '{"id": "4567abcd"}'}),
    ],
)
def test_files_are_paired_across_run_names(tmp_path, a, b):
    found = compared(summaries(tmp_path, files, a), summaries(tmp_path, files, b))
    assert [(mismatch.alarming, mismatch.aside) for mismatch in found] == [(False, ("name",))] * len(a)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"best_epoch3.pt": "1"}, {"best_epoch7.pt": "2"}),
        ({"best_is_3": ""}, {"best_is_7": ""}),
        ({"acc=0.91.pt": "1"}, {"acc=0.93.pt": "1"}),
        ({"cat/1.png": "1"}, {"dog/1.png": "1"}),
        ({"3/a": "1", "3/b": "1", "7/c": "1"}, {"3/a": "1", "7/b": "1", "7/c": "1"}),
        ({"cat/a": "", "dog/a": "", "label": "cat"}, {"cat/a": "", "dog/a": "", "label": "dog"}),
        ({"fold1/a": "", "fold2/a": "", "best": "fold1"}, {"fold1/a": "", "fold2/a": "", "best": "fold2"}),
        ({"a": "1", "b": "1"}, {"a": "1"}),
    ],
)
def test_results_in_names_are_not_run_names(tmp_path, a, b):
    first, second = summaries(tmp_path, files, a), summaries(tmp_path, files, b)
    assert alarms(first, second) and alarms(second, first)


def test_a_folder_of_several_files_may_be_named_in_words(tmp_path):
    def run(name, loss):
        return summaries(tmp_path, files, {f"runs/{name}/loss": loss, f"runs/{name}/log": f"saved in {name}"})

    assert not alarms(run("brave-otter", "0.5"), run("calm-fox", "0.5"))
    assert alarms(run("brave-otter", "0.5"), run("calm-fox", "0.6"))


def test_files_are_paired_across_times_and_noted_names(tmp_path):
    def write(run, name):
        run.evidence.names.add(name)
        files(run, {f"{time.time_ns()}/a": "1", f"tmp{name}": "2"})

    found = compared(summaries(tmp_path, write, "abcdefgh"), summaries(tmp_path, write, "ijklmnop"))
    assert [(mismatch.alarming, mismatch.aside) for mismatch in found] == [(False, ("time",)), (False, ("name",))]


@pytest.mark.parametrize("line", ["{0},{1}\n", "step {0} gave {1}\n"])
def test_the_last_line_of_a_long_file_counts(tmp_path, line):
    def write(run, last):
        run.file().write_text(line.format(1, 0.5) * 51_000 + line.format(2, last))

    assert alarms(summaries(tmp_path, write, 1), summaries(tmp_path, write, 2))
