"""Seeded damage to each stored sample. A reader refuses it in its own words, or all that uses its result works.

FUZZ_SCALE=100 runs a hundred times as many cases.
"""

import copy
import json
import os
import random
import struct
import zlib
from collections import Counter
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import samebits
from samebits.cli import main
from samebits.errors import FormatError, SettingError
from samebits.formats import golden, report, tuning
from samebits.formats.trace import frames
from samebits.launcher import command, plan
from samebits.mode.rng import epochs
from samebits.runtime import tf32
from samebits.tools.diff.diffing import compare_files
from samebits.tools.diff.page import page_of
from tests.harness import quickly

TESTS = Path(__file__).parents[1]
REPORT, TABLE = TESTS / "mode/samples/report_v1.json", TESTS / "mode/samples/tuning_v1.json"
GOLDEN = TESTS / "testing/samples/golden_v1.json"
TRACE_A, TRACE_B = (TESTS / f"formats/trace/samples/v2_{name}/rank0.stream" for name in "ab")
DATASETS = {"train": [{"next": 2, "open": [1]}, {"next": 0, "open": []}], "test": [{"next": 1, "open": []}]}
SCALE = int(os.environ.get("FUZZ_SCALE", "1"))


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


NUMBERS = [-1, 0, 1, 2, 625, -(2**31), 2**31, 2**64, -(10**30), 10**400, 0.5, float("nan"), float("inf")]
TEXTS = [
    "",
    "x",
    "-1",
    "\0",
    "\ud800",
    "\udce9",
    "é\n\x1b[2J",
    "<script>",
    "a=b",
    "x" * 5000,
    "tf32",
    "clock",
    "weights",
]
NONSENSE = [*NUMBERS, *TEXTS, None, True, False, [], [[]], [None], ["x"], {}, {"a": 1}, {"\ud800": "x"}, nested(12)]


def mutate(value, rng, nonsense=NONSENSE):
    """Replaces, drops, repeats or renames one part, in place. Most new values keep the type, to pass the checks."""
    while True:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85):
            break
        value = value[key]
    move, alike = rng.random(), [item for item in nonsense if type(item) is type(value[key])]
    if move < 0.8:
        value[key] = copy.deepcopy(rng.choice(alike if alike and move < 0.5 else nonsense))
    elif move < 0.9 and len(value) > 1:
        del value[key]
    elif isinstance(value, list):
        value.insert(key, value[key])
    else:
        value[rng.choice(TEXTS)] = value.pop(key)


def scramble(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([0, 1, 1, 4, 100, len(data)])
    return (
        data[:start]
        + rng.choice([b"", rng.randbytes(1), rng.randbytes(4), data[start:end] * 2, b"\0" * 16])
        + data[end:]
    )


def damaged_json(sample, rng):
    if rng.random() < 0.2:
        return scramble(sample.read_text().encode(rng.choice(["utf-8", "utf-16"])), rng)
    document = json.loads(sample.read_text())
    for _ in range(rng.choice([1, 1, 2])):
        mutate(document, rng)
    return json.dumps(document).encode()


def damaged_trace(rng):
    sample = rng.choice([TRACE_A, TRACE_B])
    if rng.random() < 0.1:
        return scramble(sample.read_bytes(), rng)
    parts = [(part.facts, list(part.forms), list(part.digests)) for part in frames.read(sample)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        facts, forms, digests = part = rng.choice([parts[0], *parts])
        move = rng.random()
        if move < 0.75 or not forms:
            mutate(facts, rng)
        elif move < 0.85:
            digests[rng.randrange(len(digests))] ^= 1
        elif move < 0.95:
            rng.shuffle(forms)
        else:
            parts.insert(parts.index(part), part)
    return frames.HEADER + b"".join(frames.encode(*part) for part in parts)


def fuzz(cases, attempt):
    outcomes = Counter()
    for seed in range(cases * SCALE):
        try:
            attempt(random.Random(seed))
            outcomes["read"] += 1
        except (FormatError, SettingError):
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert min(outcomes["read"], outcomes["refused"]) > cases * SCALE / 20, outcomes


def show_diff(a, b):
    result, comparison = compare_files(a, b)
    assert "\x1b" not in str(result) and "<script>" not in page_of(result, comparison)
    assert json.loads(json.dumps(result.to_dict()))["verdict"] == result.verdict


def test_traces(tmp_path):
    def attempt(rng):
        (path := tmp_path / "x.stream").write_bytes(damaged_trace(rng))
        show_diff(*rng.sample([path, rng.choice([TRACE_A, TRACE_B])], 2))

    fuzz(400, attempt)


def test_reports_in_diff(tmp_path):
    def attempt(rng):
        (path := tmp_path / "r.json").write_bytes(damaged_json(REPORT, rng))
        show_diff(path, REPORT)

    fuzz(400, attempt)


def test_reports_in_run_like(tmp_path, restored_precision):
    def attempt(rng):
        document = json.loads(REPORT.read_text())
        mutate(document if rng.random() < 0.4 else document["at_start"], rng)
        (path := tmp_path / "r.json").write_text(json.dumps(document))
        with mock.patch.dict(os.environ):
            made = plan.make(command.Command(["python"]), {}, str(path))
        assert all(b"\0" not in os.fsencode(value) for value in made.environ.values())

    # The machine is described once, and this process starts no threads.
    with mock.patch.dict(os.environ):
        plan.make(command.Command(["python"]), {"run_dir": str(tmp_path)}, None)
    described = report.read(tmp_path)
    with (
        mock.patch("samebits.mode.reporting.describe", lambda *_: dict(described)),
        mock.patch("torch.set_num_threads"),
    ):
        fuzz(400, attempt)


def test_a_long_precision_in_a_report_does_not_reach_pytorch(restored_precision):
    with pytest.raises(SettingError, match="float32_matmul_precision is 'xxx"):
        tf32.apply({"float32_matmul_precision": "x" * 5000})


def test_tuning_tables(tmp_path):
    def attempt(rng):
        (path := tmp_path / "t.json").write_bytes(damaged_json(TABLE, rng))
        table = tuning.read(path)
        assert json.dumps(table.document()) and len(table.digest()) == 64

    fuzz(500, attempt)


def test_golden_digests(tmp_path):
    def attempt(rng):
        (path := tmp_path / "g.json").write_bytes(damaged_json(GOLDEN, rng))
        assert all(type(digest) is str for named in golden.read(path).values() for digest in named.values())

    fuzz(500, attempt)


@pytest.mark.parametrize("bit_generator", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_rng_states(bit_generator, monkeypatch):
    monkeypatch.setattr(epochs, "_early", {})
    arrays = [torch.zeros(5056, dtype=torch.uint8), torch.ones(3), torch.empty(0), np.arange(3), b"x", object]
    nonsense = [*NONSENSE, *arrays, nested(100)]

    def summary():
        state = samebits.rng_state()
        return repr((state["python"], state["numpy"])), state["torch"].numpy().tobytes()

    def attempt(rng):
        state = copy.deepcopy(saved)
        if rng.random() < 0.1:
            state["torch"][rng.randrange(24)] = rng.randrange(256)
        else:
            mutate(state, rng, nonsense)
        before = summary()
        try:
            samebits.set_rng_state(state)
        except FormatError:
            assert summary() == before
            raise
        assert 0 <= min(random.random(), np.random.random(), torch.rand(1).item()) < 1

    with samebits.reproducible(1), pytest.warns(samebits.SamebitsWarning, match="saved under `samebits run`"):
        np.random.set_bit_generator(bit_generator(1))
        # Not the datasets that earlier tests left alive, which would change what the seeds damage.
        saved = samebits.rng_state() | {"streams": {"train.py:main": 2}, "datasets": DATASETS}
        fuzz(100, attempt)


@pytest.mark.parametrize("other", [[], [{"next": 0, "open": []}], [{"next": 0}], [None], "x", None, {"a": 1}])
def test_damage_under_one_key_is_named_whatever_the_other_keys_hold(other):
    with samebits.reproducible(1), pytest.raises(FormatError, match=r"datasets\['a'\]\[0\].open\[0\] is \[\]"):
        samebits.set_rng_state(samebits.rng_state() | {"datasets": {"a": [{"next": 1, "open": [[]]}], "b": other}})


def framed(text):
    return frames.HEADER + struct.pack("<IIII", len(text), 0, 0, zlib.crc32(text)) + text


def with_facts(**facts):
    return framed(json.dumps({"step": 0, **facts}).encode())


TOO_MUCH = {
    "limit of 16 levels": lambda: framed(b"[" * 30_000_000),
    "environment is nested deeper than the limit of 16": lambda: with_facts(environment={"a": nested(400)}),
    "settings is nested deeper than the limit of 16": lambda: with_facts(settings={"a": nested(16)}),
    "limit of 100 branches": lambda: with_facts(
        sites=[["f", 1, "", None, 1, [], at - 1 if at else None] for at in range(50_000)]
    ),
    r"values\[0\]\[0\] is 'xxx.*length <= 4096": lambda: with_facts(
        values=[["x" * 10**6, "", "op", None, ""]], forms=[["op", "", "", "", None, [0] * 10**4, []]]
    ),
    "an editor or a transfer": lambda: TRACE_A.read_bytes().replace(b"\n", b"\r\n"),
    "saved it as text": lambda: TRACE_A.read_bytes().decode("latin-1").encode("utf-16"),
}


@pytest.mark.parametrize("message", TOO_MUCH)
def test_a_trace_beyond_a_limit_is_refused_quickly(tmp_path, message):
    (tmp_path / "x.stream").write_bytes(TOO_MUCH[message]())
    with quickly(), pytest.raises(FormatError, match=message):
        samebits.diff(tmp_path, TRACE_A)


@pytest.mark.parametrize("read", [report.read, tuning.read, golden.read])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b" " * 5_000_000, "limit of 4 MiB"),
        (lambda: (" " * 3_000_000).encode("utf-16"), "limit of 4 MiB.*UTF-16.*as UTF-8"),
        (lambda: b'{"a":' * 500_000, "limit of 16 levels"),
        (lambda: b"9" * 4_000_000, "isn't JSON"),
        (lambda: '{"device_name": "é"}'.encode("cp1252"), "save it again as UTF-8"),
    ],
    ids=["large", "doubled", "deep", "digits", "ansi"],
)
def test_json_beyond_a_limit_is_refused_quickly(tmp_path, read, data, message):
    (tmp_path / "x.json").write_bytes(data())
    with quickly(), pytest.raises(FormatError, match=message):
        read(tmp_path / "x.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["numpy"].update(buffer_pos=-(10**9)), "position is -1000000000"),
        (lambda state: state["numpy"].update(buffer=[0] * 4097), "length <= 4096"),
        (lambda state: state["python"].update(gauss_next="x"), "gauss_next is 'x'"),
        (lambda state: state.update(rank=nested(10**4)), "limit of 16 levels"),
    ],
)
def test_an_rng_state_that_would_fail_later_is_refused(change, message):
    with samebits.reproducible(1):
        np.random.set_bit_generator(np.random.Philox(1))
        change(state := samebits.rng_state())
        with pytest.raises(FormatError, match=message):
            samebits.set_rng_state(state)


def test_a_fault_of_our_own_does_not_exit_as_different():
    with mock.patch("samebits.tools.diff.traces.compare", side_effect=MemoryError):
        done = CliRunner().invoke(main, ["diff", str(TRACE_A), str(TRACE_B)])
    assert done.exit_code == 2 and "MemoryError" in done.output
    assert CliRunner().invoke(main, ["diff", str(TRACE_A), str(TRACE_B)]).exit_code == 1
