import json
import os
import random
import struct
import time
from datetime import UTC, datetime

import pytest

from samebits.formats.results.evidence import Evidence
from samebits.formats.results.summary import masked


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def is_time(evidence, value, decimals):
    evidence.next_file()
    return evidence.is_time(value) if decimals is None else evidence.are_times([value], [0.5 * 10.0**-decimals])


def training(steps=50, clock="time"):
    """Evidence with made-up readings, and each step's duration."""
    evidence, rng, durations = Evidence(), random.Random(0), []
    now = time.time()
    evidence.read_clock(clock, now, "start")
    for _ in range(steps):
        began = now = now + rng.uniform(0.001, 0.002)
        evidence.read_clock(clock, began, "before")
        now += rng.uniform(0.05, 0.06)
        evidence.read_clock(clock, now, "after")
        durations.append(now - began)
    return evidence, durations


def test_a_reading_is_one_within_the_run():
    before, evidence = time.time() - 5, Evidence()
    now = time.time()
    assert all(map(evidence.is_time, [now, int(now), now * 1e3, int(now * 1e6), time.time_ns()]))
    assert evidence.is_time(float32(now), float32=True)
    assert not any(map(evidence.is_time, [before, now + 5, -now, 0, 1, 0.5, 10**400, float("nan"), float("inf")]))


@pytest.mark.parametrize("joined", [False, True])
def test_durations_and_what_is_made_of_them(joined):
    evidence, durations = training()
    if joined:
        evidence = Evidence.load(json.loads(json.dumps([Evidence().dump(), evidence.dump()])))
    last = durations[-1]
    made = [*durations, last * 1e3, last * 1e6, last / 60, last / 3600, 256 / last, last / 7]
    made += [sum(durations), sum(durations) / 50, sum(durations[:9]) / 9]
    assert [value for value in made if not evidence.is_time(value)] == []
    assert [value for value in made if not evidence.is_time(float32(value), float32=True)] == []
    assert [value for value in made if evidence.is_time(value * (1 + 1e-9))] == []


def test_nanoseconds():
    evidence = Evidence()
    for site, value in enumerate([10**12, 10**12 + 1_234_567]):
        evidence.read_clock("process_time_ns", value, site)
    assert evidence.is_time(1_234_567) and evidence.is_time(1_234_567 / 1e9) and not evidence.is_time(1_234_568)


def test_a_rounded_duration_needs_enough_digits():
    evidence, durations = training()
    assert is_time(evidence, round(durations[3], 7), decimals=7)
    assert not is_time(evidence, round(durations[3], 2), decimals=2)
    # A whole column needs fewer.
    assert evidence.are_times([round(value, 3) for value in durations], [5e-4] * 50)
    assert evidence.are_times([round(64 / value) for value in durations[9::10]], [0.5] * 5)
    assert not evidence.are_times([round(value, 3) for value in reversed(durations)], [5e-4] * 50)


@pytest.mark.parametrize("decimals", [None, 1, 2, 3, 4, 6])
def test_chance_matches_are_rare(decimals):
    (evidence, _), rng = training(500), random.Random(1)
    values = [round(10 ** rng.uniform(-2, 3), decimals or 17) for _ in range(2000)]
    assert sum(is_time(evidence, value, decimals) for value in values) <= (20 if decimals else 0)


def test_a_polling_loop_fills_no_memory_and_hides_no_other_line():
    evidence, durations = training(3)
    for tick in range(100_000):
        evidence.read_clock("time", time.time() + 10, "polling" if tick % 2 else tick)
    assert len(json.dumps(evidence.dump())) < 500_000 and evidence.is_time(durations[0])


FORMS = [
    *("%Y-%m-%d %H:%M:%S,123", "%Y-%m-%dT%H:%M:%S.%f", "%Y%m%d-%H%M%S", "%Y%m%d%H%M%S", "%Y-%m-%d/%H-%M-%S"),
    *("%Y_%m_%d_%H_%M", "%b%d_%H-%M-%S", "%m%d %H:%M:%S.%f", "%m/%d/%Y %H:%M:%S", "%a %b %d %H:%M:%S", "%H:%M:%S"),
]


@pytest.mark.parametrize("form", FORMS)
def test_a_printed_time_is_one_within_the_run(form):
    evidence = Evidence()
    for zone in (None, UTC):
        assert masked(f"at {datetime.now(zone):{form}}.", evidence) == "at <time>."
    earlier = f"at {datetime.fromtimestamp(time.time() - 3 * 86_400 - 1000):{form}}."
    assert masked(earlier, evidence) == earlier


@pytest.mark.parametrize("others", [0, 100])
def test_names_are_those_that_were_noted(others):
    evidence = Evidence()
    evidence.names |= {"4321", "q_zx7kwp", *(os.urandom(16).hex() for _ in range(others))}
    assert masked("/tmp/tmpq_zx7kwp/4321.log", evidence) == "/tmp/tmp<name>/<name>.log"
    assert masked("0.4321 14321 /tmp/tmpabcdefgh", evidence) == "0.4321 14321 /tmp/tmpabcdefgh"
    assert (masked("pid 4321", evidence), masked("pid 4322", evidence)) == ("pid <name>", "pid 4322")
