"""Replay on the CPU, with a "kernel" that copies bytes between the addresses that it is given."""

import ctypes

import pytest
import torch

from samebits.runtime import replay


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setattr(replay, "current_device", lambda: -1)
    monkeypatch.setattr(replay, "current_stream", lambda device: 0)


def copy(to, source):
    size = to.nbytes

    def launch(stream, addresses):
        ctypes.memmove(*addresses, size)

    replay.note_launch((to, source), launch)
    launch(0, [to.data_ptr(), source.data_ptr()])
    return to


def checked(fn, make=lambda: (torch.rand(8),), calls=5):
    """How many of the calls ran `fn` itself. All must give its result."""
    ran = []
    quick = replay.replayed(lambda *args: (ran.append(1), (fn(*args), "label"))[1])
    for _ in range(calls):
        args = make()
        result, label = quick(*args)
        assert torch.equal(result, fn(*args)) and label == "label"
    return len(ran)


def test_views_allocations_sorts_and_launches_are_replayed():
    def fn(x):
        ordered, _ = copy(x.new_empty(4), x.view(2, 4)[1]).sort(stable=True)
        out = x.new_full((8,), 0)
        copy(out[2:6], ordered)
        return out.view(2, 4)

    assert checked(fn) == 2


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_conversions_and_other_views_of_a_result_are_replayed(context):
    with context():
        assert checked(lambda x: copy(x.new_empty(8), x[:]).to(torch.float64).view(torch.int64).view(2, 4).t()) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: copy(x.new_empty(8), x[:]).mul_(2),
        lambda x: copy(x.new_empty(8), x.view(2, 4).t().reshape(8)),
        lambda x: copy(x.new_empty(4), x[4:] if x[0] > 0.5 else x[:4]),
        lambda x: copy(x.new_empty(8), x[:])[1:],
        lambda x: x[:4].sort(stable=True)[0],
        lambda x: x[4:].double(),
    ],
    ids=[
        "another op",
        "a hidden copy",
        "a choice by value",
        "part of an allocation",
        "a sort of a part",
        "a part converted",
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_anything_else_is_not(fn, context):
    with context():
        assert checked(fn) == 5


def test_a_blind_watcher_records_nothing():
    def fn(x, y):
        return copy(x, y).mul_(2)

    with torch._C._DisableTorchDispatch():
        assert checked(fn, lambda: (torch.rand(8), torch.rand(8))) == 5


def test_each_argument_is_part_of_the_signature():
    def fn(x, start):
        return copy(x.new_empty(2), x[start * x.stride(0) :])

    quick = replay.replayed(lambda *args: (fn(*args), ""))
    for _ in range(4):
        for args in ((torch.rand(8), 1), (torch.rand(8), 2), (torch.rand(16)[::2], 1), (torch.rand(8).double(), 1)):
            assert torch.equal(quick(*args)[0], fn(*args))


def test_arguments_that_overlap_the_target_take_the_long_way():
    ran = []
    quick = replay.replayed(lambda x, y: (ran.append(1), (copy(x[:], y), ""))[1])
    for _ in range(3):
        quick(torch.rand(4), torch.rand(4))
    both = torch.rand(8)
    quick(both[:4], both[4:])
    assert len(ran) == 3
