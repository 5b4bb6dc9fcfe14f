"""Sketches: the same on every path, a fair estimate of distance, and of no use for getting a batch back."""

import importlib.util
import math
import struct

import pytest
import torch
from torch import nn

import samebits
from samebits.formats.trace import frames, measures
from samebits.formats.trace.reading import Trace
from samebits.ops.digest.cpu import sketch as in_c
from samebits.ops.digest.reference import sketch as reference
from samebits.tools.record.sketching import Role, Sketcher, totals
from tests.harness import DEVICES
from tests.recordings import recorded

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def masked(count, dtype):
    x = values(count).to(dtype)
    x[3::11] = -math.inf
    return x


def sketched(x, role=Role.RESULT, whole=True):
    sketcher = Sketcher()
    sketcher.whole = whole
    pending = sketcher.of(x, role)
    for wait in sketcher.send():
        wait()
    return pending and pending.kept()


def assert_same_sums(found, expected):
    assert [*found.buckets, found.squares] == pytest.approx([*expected.buckets, expected.squares], rel=1e-12, abs=1e-10)
    assert found.seen == expected.seen


@pytest.mark.parametrize("dtype", DTYPES)
def test_c_matches_the_reference(dtype):
    assert in_c._built() is not None
    for count, stride in [(1, 1), (7, 1), (17, 1), (1024, 1), (1025, 1), (7000, 3), (6145, 3), (140_000, 1)]:
        x = masked(count + 1, dtype)[1:]
        assert_same_sums(in_c.sketch(x, stride), reference.sketch(x, stride))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("device", DEVICES)
def test_triton_matches_the_reference(device, monkeypatch):
    from samebits.ops.digest.kernels import sketch

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    cases = [(masked(count, dtype), 1) for count, dtype in zip((1, 1024, 1500, 37), DTYPES, strict=True)]
    cases += [(masked(6200, torch.float32), 3)]
    if device == "cpu":
        # So that a program takes several tiles of a small tensor.
        monkeypatch.setattr(sketch, "TURNS", 2), monkeypatch.setattr(reference, "TURNS", 2)
    else:
        cases += [(masked(2**25 + 5, dtype), stride) for dtype in DTYPES for stride in (1, 129)]
    rows, starts = torch.empty(16384, sketch.WIDTH, dtype=torch.float64, device=device), [0]
    for x, stride in cases:
        starts.append(starts[-1] + sketch.sketch_into(rows, starts[-1], x.to(device), stride))
    found = totals(rows[: starts.pop()].cpu().numpy().tobytes(), starts)
    for sums, case in zip(found, cases, strict=True):
        assert_same_sums(sums, reference.sketch(*case))


@pytest.mark.gpu
def test_a_gpu_gives_the_sketch_of_a_cpu_and_does_not_wait():
    x, sketcher = values(3000, 700), Sketcher()
    moved = x.cuda()
    views = [lambda x: x, lambda x: x.T, lambda x: x.view(-1)[1:], lambda x: x.bfloat16()]
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            pending = [sketcher.of(view(moved), Role.RESULT) for view in views * 40]
            waits = sketcher.send()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) > 1 and not any(wait() for wait in waits)
    for view, each in zip(views, pending[-4:], strict=True):
        assert measures.distance(each.kept(), sketched(view(x))) < 1e-12


def test_strides_and_shapes_do_not_count_and_no_generator_moves():
    x, state = values(4, 6, 8, 10), torch.get_rng_state()
    wide = torch.stack([x, x], -1)
    for same in (x.view(-1), x.contiguous(memory_format=torch.channels_last), wide[..., 0], (-x)._neg_view()):
        assert sketched(same) == sketched(x)
    assert measures.distance(sketched(x.mT), sketched(x)) > 0.3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("whole", [True, False])
def test_distances_are_estimated_within_a_small_factor(whole):
    x = values(600, 1024).double()
    column = torch.zeros(1024).index_fill(0, torch.tensor(5), 32.0)
    for seed, size in enumerate([1e-9, 1e-6, 1e-3, 0.1]):
        for error in (values(600, 1024, seed=seed + 1), values(600, 1, seed=seed + 1) * column, x):
            found = measures.distance(sketched(x, whole=whole), sketched(x + size * error.double(), whole=whole))
            assert size / 4 < found < size * 3


def test_what_could_give_a_batch_back_has_no_sketch():
    tokens = torch.arange(4096) * 7919 % 1000
    few = torch.zeros(4096).index_copy(0, torch.arange(12), values(12))
    labels = nn.functional.one_hot(tokens).float()
    for x in (tokens, tokens > 9, labels, labels * 0.9 + 1e-4, (tokens % 16).float(), few, values(63), torch.ones(999)):
        assert sketched(x) is None
    assert [len(sketched(values(count)).sums) for count in (64, 255, 4096)] == [2, 2, 8]
    assert sketched(values(7), Role.GRADIENT) is None and len(sketched(values(40), Role.GRADIENT).sums) == 1


@pytest.mark.parametrize("level", ["op", "step"])
def test_a_trace_holds_the_losses_and_no_element(tmp_path, level):
    batches, losses = [values(2, 3), values(1, 1), values(40, 8)], []
    with samebits.record(tmp_path, level=level):
        weight = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([weight], 0.1)
        for batch in torch.utils.data.DataLoader(batches, batch_size=None):
            loss = (batch.clone() * 1 * weight).exp().mean()
            loss.backward(), optimizer.step(), losses.append(loss.item())
    (stream,) = Trace(tmp_path).ordered
    assert stream.losses() == {step: [loss] for step, loss in enumerate(losses)}
    data = b"".join(frame.measures for frame in frames.read(stream.path))
    for number in torch.cat([batch.abs().view(-1) for batch in batches]).tolist():
        assert struct.pack("<f", number) not in data and struct.pack("<f", -number) not in data
    assert not any(each.sketch for _, found, *_ in stream.measured(kinds=("batch",)) for each in found)


@pytest.mark.parametrize("level", ["op", "step"])
def test_measures_at_most_triple_a_trace(tmp_path, level):
    net = nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(32, 32, bias=False), nn.Tanh())])
    optimizer = torch.optim.Adam(net.parameters(), foreach=True)
    with samebits.record(tmp_path, level=level):
        for step in range(17):
            optimizer.zero_grad(), net(values(16, 32, seed=step)).square().mean().backward(), optimizer.step()
    # Leaving out the first steps, whose tables would flatter it.
    parts = list(frames.read(Trace(tmp_path).ordered[0].path))[3:]
    bare = sum(len(frames.encode(part.facts, list(part.forms), list(part.digests))) for part in parts)
    assert 0 < sum(len(part.measures) + 16 for part in parts) < 2 * bare


@pytest.mark.parametrize("across", ["runs", "batches", "hardware"])
@pytest.mark.parametrize("compiler", [True, False])
def test_every_level_lets_sketches_through(tmp_path, monkeypatch, across, compiler):
    x = values(20, 30)
    expected = sketched(x.T)
    if not compiler:
        monkeypatch.setattr(in_c, "_built", lambda: None)
    with samebits.reproducible(0, across=across), samebits.record(tmp_path, level="step"):
        weight = nn.Parameter(x.T)
        torch.optim.SGD([weight], 0.1).step()
    start, weights = (found[0].sketch for _, found, *_ in Trace(tmp_path).ordered[0].measured())
    assert start == weights and measures.distance(start, expected) < 1e-7


def test_damaged_measures_are_refused(tmp_path):
    stream = Trace(recorded(tmp_path / "a")).ordered[0]
    data, count = next((part.measures, len(part.digests)) for part in frames.read(stream.path) if part.measures)
    assert any(each.sketch for each in measures.decode(data, count))
    for bad, size in ((data[:-16], count), (data, count + 1), (data[:9] + b"?" + data[10:], count), (b"\1", count)):
        with pytest.raises(ValueError, match=r"measures don't fit|sums"):
            measures.decode(bad, size)
    stream.path.write_bytes(frames.HEADER + frames.encode({"step": 0, "measures": 5}, [], []))
    with pytest.raises(samebits.SamebitsError, match="no room for its measures"):
        Trace(stream.path)
