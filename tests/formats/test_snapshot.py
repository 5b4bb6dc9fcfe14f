"""The snapshot's format: its sample, its limits, and seeded damage."""

import json
import re
from pathlib import Path

import msgspec
import pytest
import torch
from xxhash import xxh3_128_digest

from samebits.errors import FormatError
from samebits.formats import snapshot
from samebits.launcher.command import Command
from samebits.tools.replay.loading import Tensors
from samebits.tools.replay.runs import environment_for
from tests.formats.test_fuzz import fuzz, mutate, nested, scramble
from tests.harness import quickly

SAMPLE = Path(__file__).parent / "samples/snapshot_v1.safetensors"


def parts():
    data = SAMPLE.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    return header, json.loads(header["__metadata__"]["samebits"]), data[end:-16]


def joined(header, document, tensors):
    """With a checksum that fits."""
    text = document if isinstance(document, str) else json.dumps(document)
    text = json.dumps(header | {"__metadata__": {"samebits": text}}).encode()
    text += b" " * (-len(text) % 8)
    data = len(text).to_bytes(8, "little") + text + tensors
    return data + xxh3_128_digest(data)


def test_the_sample_opens():
    found, tensors = snapshot.read(SAMPLE), Tensors(SAMPLE)
    assert (found.step, found.reason, found.scaler["scale"], found.launcher.seed) == (2, "step", 4.0, 0)
    assert [call.name for call in found.calls] == ["Sequential", "mse_loss", "mul", "mul"]
    (x,), _ = tensors.built(found.calls[0].arguments)
    assert torch.equal(x, tensors.built(found.batches[0].value)[0]) and x.shape == (3, 2)
    assert tensors.built(found.optimizer.state["model0/0.bias"])["step"] == 2


def test_todays_writer_gives_the_sample(tmp_path):
    header, document, data = parts()
    names = {stored: name for name, (stored, _) in snapshot.DTYPES.items()}
    tensors = {
        name: snapshot.Stored(names[entry["dtype"]], entry["shape"], [data[slice(*entry["data_offsets"])]].copy)
        for name, entry in header.items()
        if name not in ("__metadata__", "checksum")
    }
    snapshot.write(tmp_path / "again", found := snapshot.read(SAMPLE), tensors)
    assert (tmp_path / "again").read_bytes() == SAMPLE.read_bytes()
    with pytest.raises(FileExistsError):
        snapshot.write(tmp_path / "again", found, {})
    documented = set(
        re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/reference/formats.md").read_text("utf-8"))
    )
    kinds = found, found.models[0], found.calls[0], found.batches[0], found.optimizer, next(found.references())
    assert {*document, *(name for each in kinds for name in msgspec.structs.asdict(each))} <= documented


def test_damage(tmp_path):
    def attempt(rng):
        (header, document, tensors), move = parts(), rng.random()
        for _ in range(rng.choice([1, 1, 2])):
            mutate(header if move < 0.2 else document, rng)
        data = scramble(SAMPLE.read_bytes(), rng) if move > 0.85 else joined(header, document, tensors)
        # A new file, since the last one may still be mapped.
        (path := tmp_path / "x").unlink(missing_ok=True)
        path.write_bytes(data)
        found = snapshot.read(path)
        assert move <= 0.85 or data == SAMPLE.read_bytes()
        opened = Tensors(path)
        assert [opened.built(tree) for tree in found.trees()] and [*map(opened.values, found.references())]
        assert all("\0" not in value for value in environment_for(Command(["python"]), found).values())

    fuzz(200, attempt)


def changed(**fields):
    header, document, tensors = parts()
    return joined(header, document | fields, tensors)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: (2**26).to_bytes(8, "little") + bytes(2**26), "limit of 32 MiB"),
        (lambda: joined({}, "[" * 10**6, b""), "limit of 16 levels"),
        (lambda: changed(generators=nested(16)), "limit of 16 levels"),
        (lambda: changed(format_version=2), "Upgrade samebits"),
        (lambda: changed(generators={"tensor": "call0/0/0", "strides": [2**40, 1]}), "doesn't fit its shape"),
        (lambda: changed(generators={"tensor": "other"}), "lacks the tensor 'other'"),
        (lambda: joined({}, "{}", b""), 'lacks "format"'),
        (lambda: SAMPLE.read_bytes()[:-1], "cut short"),
        (lambda: b"", "cut short"),
    ],
)
def test_a_file_beyond_a_limit_is_refused_quickly(tmp_path, data, message):
    (tmp_path / "x").write_bytes(data())
    with quickly(), pytest.raises(FormatError, match=message):
        snapshot.read(tmp_path / "x")
