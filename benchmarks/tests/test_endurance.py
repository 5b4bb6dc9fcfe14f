"""benchmarks/endurance.py, for a short run."""

import pytest

from samebits.formats.trace.reading import Trace

STEPS = 1000


@pytest.fixture
def endurance(script):
    return script("endurance")


def test_step_digests_keep_memory_flat(endurance, tmp_path):
    readings = endurance.measure(STEPS, tmp_path)
    assert endurance.is_flat(readings), readings
    (stream,) = Trace(tmp_path).streams
    assert stream.steps == STEPS and sum(event.form.kind == "weights" for event in stream) == STEPS


def test_a_leak_of_one_object_in_each_step_is_seen(endurance, tmp_path):
    kept = []
    readings = endurance.measure(STEPS, tmp_path, each_step=lambda: kept.append(object()))
    assert not endurance.is_flat(readings), readings
