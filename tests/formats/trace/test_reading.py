import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits
from samebits.formats.trace import frames
from samebits.formats.trace.reading import Stream

SAMPLES = Path(__file__).parent / "samples"
WHOLE = (SAMPLES / "v1_a" / "rank0.stream").read_bytes()


def test_version_1_opens_whole_with_no_torch():
    code = f"""
import sys, samebits
found = samebits.diff({str(SAMPLES / "v1_a")!r}, {str(SAMPLES / "v1_b")!r})
assert not {{"torch", "numpy"}} & set(sys.modules)
print(found.verdict, found.cause.kind, found.cause.line, found.cause.step, found.compared.ops, found.cause.source.text)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "different unseeded 13 2 19 x = x + np.random.default_rng().random()", done.stderr


def test_version_2_opens_whole_and_compares_with_version_1():
    found = samebits.diff(SAMPLES / "v2_a", SAMPLES / "v2_b")
    assert (found.cause.kind, found.cause.line, found.cause.step, found.compared.ops) == ("unseeded", 13, 2, 19)
    assert list(Stream(SAMPLES / "v2_a" / "rank0.stream").files) == ["last.pt"]
    across = samebits.diff(SAMPLES / "v1_a", SAMPLES / "v2_a")
    assert (across.cause.kind, across.cause.line, across.cause.step, across.compared.ops) == ("unseeded", 13, 2, 19)


def test_version_3_opens_whole_and_compares_with_older_ones():
    found = samebits.diff(SAMPLES / "v3_a", SAMPLES / "v3_b")
    assert (found.size.kind, found.size.step, found.size.line) == ("rounding", 0, 13)
    assert list(Stream(SAMPLES / "v3_a" / "rank0.stream").losses()) == [0, 1, 2]
    for old in ("v1_a", "v2_a"):
        assert samebits.diff(SAMPLES / old, SAMPLES / "v3_a").size.kind == "unknown"


def test_every_prefix_reads_up_to_its_last_whole_step(tmp_path):
    path, steps = tmp_path / "cut.stream", []
    for size in range(len(frames.HEADER), len(WHOLE), 7):
        path.write_bytes(WHOLE[:size])
        stream = Stream(path)
        assert stream.end is None and len(list(stream)) == stream.events
        steps.append(stream.steps)
    assert steps == sorted(steps) and set(steps) == {0, 1, 2, 3}
    assert samebits.diff(path, SAMPLES / "v1_a").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short before its first record"),
        (WHOLE[:9], "cut short before its first record"),
        (b"\x80\x04 a pickle, or anything else", "is not a samebits trace"),
        (frames.MAGIC + struct.pack("<I", 4), "format version 4.*Upgrade samebits"),
        (frames.HEADER + struct.pack("<IIII", 2**31, 0, 0, 0), "over the limit of 64 MiB"),
        (frames.HEADER + frames.encode({"step": 5}, [], []), "step 5 follows step 0"),
        (frames.HEADER + frames.encode({"step": 0}, [3], []), "malformed"),
        (WHOLE[:100] + b"!" + WHOLE[101:], "fails its checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_a_clear_message(tmp_path, data, message):
    (tmp_path / "bad.stream").write_bytes(data)
    with pytest.raises(samebits.SamebitsError, match=message):
        samebits.diff(tmp_path, SAMPLES / "v1_a")


@given(st.data())
def test_a_damaged_trace_is_never_identical(tmp_path, data):
    at = data.draw(st.integers(0, len(WHOLE) - 1))
    (tmp_path / "x.stream").write_bytes(
        WHOLE[:at] + bytes([WHOLE[at] ^ data.draw(st.integers(1, 255))]) + WHOLE[at + 1 :]
    )
    try:
        verdict = samebits.diff(tmp_path, SAMPLES / "v1_a").verdict
    except samebits.SamebitsError:
        verdict = "refused"
    assert verdict in ("refused", "inconclusive")


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("packages", "environment") or not path:
                yield from places_in(item, (*path, key))


@settings(max_examples=400)
@given(st.data(), st.sampled_from([None, -1, 10**30, 0.5, "", "x", [], [[]], {}, {"a": 1}, True]))
def test_well_framed_nonsense_is_refused_or_compared(tmp_path, data, nonsense):
    parts = list(frames.read(SAMPLES / "v1_b" / "rank0.stream"))
    holder = data.draw(st.sampled_from(parts)).facts
    *path, last = data.draw(st.sampled_from(list(places_in(holder))[1:]))
    for key in path:
        holder = holder[key]
    holder[last] = nonsense
    encoded = (frames.encode(part.facts, list(part.forms), list(part.digests)) for part in parts)
    (tmp_path / "x.stream").write_bytes(WHOLE[: len(frames.HEADER)] + b"".join(encoded))
    try:
        shown = str(samebits.diff(tmp_path, SAMPLES / "v1_a"))
    except samebits.SamebitsError as error:
        shown = str(error)
    assert "IDENTICAL" not in shown or last == "step"


def test_a_copy_with_stray_files_reads_the_same(tmp_path):
    copy = shutil.copytree(SAMPLES / "v1_a", tmp_path / "a copy é")
    (copy / "._rank0.stream").write_bytes(b"\0\5\26\7")
    (copy / ".DS_Store").write_bytes(b"\0")
    assert samebits.diff(copy, SAMPLES / "v1_a").verdict == "identical"
