import itertools

import pytest
import torch

import samebits
from samebits.testing import assert_reproducible, assert_resumable
from tests import recordings
from tests.recordings import Training, line_of


def test_a_repeatable_call_passes_and_leaves_the_generators_alone():
    before = torch.get_rng_state()
    assert_reproducible(
        lambda x: torch.nn.functional.dropout(x).sum(), torch.ones(9, requires_grad=True), backward=True
    )
    assert torch.equal(before, torch.get_rng_state())


def test_a_call_that_varies_fails_at_its_line():
    counter = itertools.count()

    def shaky(x):
        x = x.exp()
        return x + next(counter)  # shaky

    with pytest.raises(AssertionError, match=rf"(?s)varies: 5 distinct.*test_assertions.py:{line_of('shaky')}"):
        assert_reproducible(shaky, torch.ones(3))


def test_a_call_that_raises_fails():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        assert_reproducible(lambda: 1 / 0)


def whole_save(training):
    return training.save() | {"rng": samebits.rng_state()}


def whole_load(training, checkpoint):
    training.load(checkpoint)
    samebits.set_rng_state(checkpoint["rng"])


def test_a_whole_checkpoint_resumes():
    assert_resumable(Training, Training.step, whole_save, whole_load, at=1)


def test_a_checkpoint_with_no_rng_state_fails_at_its_line():
    line = line_of("checkpoint", recordings.__file__)
    with pytest.raises(AssertionError, match=rf"(?s)resumed at step 3.*recordings.py:{line} made a checkpoint"):
        assert_resumable(Training, Training.step, Training.save, Training.load)


def test_a_checkpoint_with_no_optimizer_state_fails():
    def load(training, checkpoint):
        training.model.load_state_dict(checkpoint["model"])
        samebits.set_rng_state(checkpoint["rng"])

    with pytest.raises(AssertionError, match=r"(?s)DIFFERENT from step 3.*optimizer"):
        assert_resumable(Training, Training.step, whole_save, load)


def test_a_run_that_does_not_repeat_is_not_blamed_on_its_checkpoint():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="Two unbroken runs differ"):
        assert_resumable(Training, lambda t, n: t.step(n, lambda x, _: x + next(counter)), whole_save, whole_load)


def test_a_break_after_the_last_step_is_refused():
    with pytest.raises(samebits.SamebitsError, match="from 1 to 5, not 6"):
        assert_resumable(Training, Training.step, whole_save, whole_load, at=6)
