"""Causes and verdicts that turn on what a script does outside torch."""

import copy
import io
import os
import queue
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import samebits
from samebits.formats.trace.reading import Trace
from samebits.tools.diff import sources, traces
from samebits.tools.diff.clues import Clues
from samebits.tools.record import hooks
from samebits.tools.record.watch import draws
from tests.recordings import Training, line_of

DRAWS = {
    "nothing": lambda rng: 0.0,
    "NumPy's": lambda rng: np.random.rand(),
    "Python's": lambda rng: random.random(),
    "of your own": lambda rng: float(rng.permutation(99)[0]),
}


@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize(
    ("source", "left_out", "kind", "text"),
    [
        ("NumPy's", "", "rng_state", "NumPy's generator"),
        ("Python's", "", "rng_state", "Python's generator"),
        ("of your own", "", "rng_state", "of your own"),
        ("nothing", "optimizer", "checkpoint", "not the optimizer's state"),
        ("nothing", "scheduler", "checkpoint", "not the scheduler's state"),
    ],
)
def test_what_a_new_process_did_not_get_back(tmp_path, level, source, left_out, kind, text):
    def build():
        random.seed(0)
        np.random.seed(0)
        training = Training()
        scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 2)
        return training, {"model": training.model, "optimizer": training.optimizer, "scheduler": scheduler}

    def train(training, parts, numbers):
        rng = np.random.default_rng(0) if source == "of your own" else None
        for number in numbers:
            training.step(number, lambda x, _: x + DRAWS[source](rng))
            parts["scheduler"].step()
        return {name: part.state_dict() for name, part in parts.items()}, torch.get_rng_state()  # saved

    with samebits.record(tmp_path / "whole", level=level):
        train(*build(), range(7))
    checkpoint, rng_state = train(*build(), range(3))
    with samebits.record(tmp_path / "resumed", level=level):
        training, parts = build()
        for name in parts.keys() - {left_out}:
            parts[name].load_state_dict(checkpoint[name])  # loaded
        torch.set_rng_state(rng_state)
        train(training, parts, range(3, 7))
    cause = samebits.diff(tmp_path / "whole", tmp_path / "resumed").cause
    assert (cause.kind, cause.line) == (kind, line_of("loaded" if left_out else "saved")) and text in cause.summary


def seed_everything(seed):
    random.seed(seed)
    torch.manual_seed(seed)


def test_a_seed_is_followed_to_the_line_that_chose_it(diff_of):
    def run(second):
        chosen = os.getpid() + second  # chosen
        seed_everything(chosen % 2**31)
        torch.rand(3)

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("seed", line_of("chosen"))


def test_seeding_torch_at_its_first_draw_cures_that_draw_too(diff_of):
    def run(second, interventions):
        torch.manual_seed(second)
        hooks.session.plan = hooks.session.plan._replace(interventions=interventions)
        draws._seeded.discard("torch")
        torch.nn.Linear(2, 2)

    assert diff_of(lambda second: run(second, ())).verdict == "different"
    assert diff_of(lambda second: run(second, (("unseeded", "", 0),))).verdict == "identical"


def test_each_unseeded_generator_is_one_suspect(tmp_path):
    for name in "ab":
        with samebits.record(tmp_path / name):
            draws._seeded.discard("torch")
            torch.rand(2)
            np.random.default_rng().random()  # own
    found = traces.compare(Trace(tmp_path / "a"), Trace(tmp_path / "b"))
    interventions = {suspect.intervention for suspect in sources.of_values(Clues(found, whole=True))}
    assert interventions == {("unseeded", "torch", 0), ("unseeded", __file__, line_of("own"))}


def test_a_copy_of_a_generator_is_not_unseeded(diff_of):
    def run(second):
        copy.deepcopy([np.random.default_rng(0), random.Random(0), np.random.RandomState(0)])
        torch.tensor(second)

    assert diff_of(run).cause.kind == "data"


def test_a_workers_seed_is_not_blamed_for_the_loaders_generator(diff_of):
    def seed_worker(_):
        np.random.seed(torch.initial_seed() % 2**32)

    def run(second):
        generator = torch.Generator()
        generator.seed()  # fresh
        options = {"num_workers": 1, "worker_init_fn": seed_worker, "multiprocessing_context": "fork"}
        list(DataLoader([0], collate_fn=lambda _: np.random.rand(1), generator=generator, **options))

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("unseeded", line_of("fresh"))


def test_a_queue_that_threads_feed(diff_of):
    def run(second):
        results = queue.Queue()
        for number in (second, not second):
            thread = threading.Thread(target=lambda number=number: results.put(float(number)))
            thread.start()
            thread.join()
        first = results.get()  # taken
        torch.tensor(first)

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("completion_order", line_of("taken"))


def test_an_array_that_was_filled_is_compared(diff_of):
    def run(second):
        array = np.empty(4)
        array[:] = np.random.default_rng().random(4)  # unseeded
        torch.from_numpy(array)

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("unseeded", line_of("unseeded"))


def test_memory_that_a_loader_left_unwritten(diff_of):
    def run(second):
        def collate(rows):
            padded = torch.empty(2, 4)  # padded
            np.from_dlpack(padded)[:] = second
            return padded

        list(DataLoader(range(2), batch_size=2, collate_fn=collate))

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("uninitialised", line_of("padded"))


def test_data_from_a_file_has_the_line_that_loaded_it(diff_of):
    files = [io.BytesIO(), io.BytesIO()]
    for number, file in enumerate(files):
        torch.save({"x": torch.full((3,), number)}, file)

    def run(second):
        data = torch.load(io.BytesIO(files[second].getvalue()))  # read
        data["x"].sum()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("data", line_of("read"))


def test_another_field_of_a_batch_is_no_reordering(diff_of):
    found = diff_of(lambda second: list(DataLoader([(torch.arange(4), second)] * 2, batch_size=2)))
    assert found.cause.kind == "data"


def test_an_ops_string_argument_is_an_input(diff_of):
    found = diff_of(lambda second: torch.arange(-3, 3).div(2, rounding_mode="floor" if second else "trunc"))
    assert found.cause.kind == "data"


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("more", [slice(1, None), slice(None, -1)])
def test_a_last_evaluation_of_another_length_is_a_difference(diff_of, steps, more):
    def run(second):
        training = Training()
        for number in range(steps):
            training.step(number)
        sum(x.sum().item() for x in training.data[more if second else slice(None)])
        training.data.sum()

    assert diff_of(run).cause.kind == "control_flow"


def test_logging_after_the_last_step_is_none(diff_of):
    def run(second):
        loss = Training().step(0)
        if second:
            loss.item()

    assert diff_of(run).verdict == "identical"


def test_an_early_end_has_the_line_that_ends_the_loop(diff_of):
    def run(second):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(9):
            model(torch.ones(2)).backward()
            optimizer.step()
            if number > 2 + second:  # ends
                break

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("control_flow", line_of("ends"))


def test_another_number_of_accumulated_batches(diff_of):
    def run(second):
        training = Training()
        for number in range(2 + second):  # accumulates
            training.model(training.data[number]).sum().backward()
        training.optimizer.step()

    cause = diff_of(run).cause
    assert (cause.kind, cause.line) == ("control_flow", line_of("accumulates"))


class Meter:
    def __init__(self):
        self.values = []

    def update(self, value):
        self.values.append(value)

    def median(self):
        return torch.tensor(list(self.values)).median().item()


def test_timings_are_no_difference(diff_of):
    def run(second):
        meter, began = Meter(), time.perf_counter()
        for rows, _ in DataLoader([(torch.ones(2), time.perf_counter()) for _ in range(20)]):
            meter.update(time.perf_counter() - began)
            str(rows.sum() / (time.perf_counter() - began))
        meter.median()

    assert diff_of(run).verdict == "identical"


def test_a_name_that_holds_a_time_in_another_function_is_compared(diff_of):
    def run(second):
        began = float(second)
        torch.tensor(began).item()

    assert diff_of(run).verdict == "different"
