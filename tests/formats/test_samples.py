"""Today's writers give the stored samples' form. That each sample still reads is tested beside its reader."""

import json
import random
import re
from pathlib import Path

import numpy as np
import torch

import samebits
from samebits.formats import golden, report, tuning
from samebits.formats.trace import frames
from tests.recordings import recorded

TESTS = Path(__file__).parents[1]
TRACE = TESTS / "formats/trace/samples/v3_a/rank0.stream"


def form_of(value):
    if isinstance(value, dict):
        return {name: form_of(each) for name, each in value.items()}
    return value.dtype if isinstance(value, torch.Tensor) else type(value)


def test_report(tmp_path):
    sample = json.loads((TESTS / "mode/samples/report_v1.json").read_text())
    with samebits.reproducible(run_dir=tmp_path):
        written = json.loads((tmp_path / report.file_name()).read_text("ascii"))
    assert [name for name in written if name in sample] == list(sample)
    assert (written["format"], written["format_version"]) == (sample["format"], sample["format_version"])
    assert (
        list(written["at_start"]) == [*sample["at_start"], "across"] and written["tf32"].keys() == sample["tf32"].keys()
    )


def test_tuning_table(tmp_path):
    sample = TESTS / "mode/samples/tuning_v1.json"
    tuning.write(tmp_path / "t.json", table := tuning.read(sample))
    assert (tmp_path / "t.json").read_bytes() == sample.read_bytes()
    # Reports hold this, and `--like` compares it.
    assert table.digest() == "7e6eb395e5b10473444a6304ddc354125d8e1ed411c4b91da60699a35f442042"


def test_golden_digests(tmp_path):
    sample = TESTS / "testing/samples/golden_v1.json"
    ((platform, named),) = golden.read(sample).items()
    golden.store(tmp_path / "g.json", platform, "value", named["value"])
    assert (tmp_path / "g.json").read_bytes() == sample.read_bytes()
    assert golden.file_for(Path("t/test_a.py"), "test_b[É 1]") == Path("t/golden/test_a/test_b___1_-381b6c2c.json")


def test_rng_state():
    sample = torch.load(TESTS / "mode/samples/rng_state_v1.pt", weights_only=True)
    with samebits.reproducible():
        random.gauss(0, 1)
        # Other tests' data sets may still be counting passes.
        state = samebits.rng_state()
        assert form_of({name: state[name] for name in state if name != "datasets"} | {"gpus": {}}) == form_of(sample)


def test_trace_framing():
    parts = (
        frames.encode(part.facts, list(part.forms), list(part.digests), part.measures) for part in frames.read(TRACE)
    )
    assert frames.HEADER + b"".join(parts) == TRACE.read_bytes()


def columns(stream):
    """Each field's type. For a table, the type in each column."""
    found = set()
    for name, value in (field for part in frames.read(stream) for field in part.facts.items()):
        rows = value if isinstance(value, list) else ()
        found |= {(name, type(value))} | {(name, at, type(x)) for row in rows for at, x in enumerate(row)}
    return found


def test_trace_fields(tmp_path):
    def unseeded(x, number):
        if number:
            torch.save(x, tmp_path / "last.pt")
            x = x + np.random.default_rng().random()
        return x

    (stream,) = recorded(tmp_path, unseeded, count=2).glob("*.stream")
    assert columns(TRACE) <= columns(stream)
    documented = set(re.findall(r"`(\w+)`", (TESTS.parent / "docs/reference/formats.md").read_text("utf-8")))
    assert {name for name, *_ in columns(stream)} <= documented
