"""Replay on the CPU, with a "kernel" that copies bytes between the addresses that it is given."""

import ctypes

import pytest
import torch

from samebits.runtime import replay

OUTSIDE = torch.rand(8)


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


def checked(fn, make=lambda: (torch.rand(8),), calls=5, patience=1):
    """How many of the calls ran `fn` itself. All must give its result."""
    ran = []
    quick = replay.replayed(lambda *args: (ran.append(1), (fn(*args), "label"))[1], patience)
    for _ in range(calls):
        args = make()
        result, label = quick(*args)
        torch.testing.assert_close(result, fn(*args), rtol=0, atol=0, check_stride=True)
        assert label == "label"
    return len(ran)


def test_views_allocations_sorts_and_launches_are_replayed():
    def fn(x):
        ordered, _ = copy(x.new_empty(4), x.view(2, 4)[1]).sort(stable=True)
        out = x.new_full((8,), 0)
        copy(out[2:6], ordered)
        return out.view(2, 4)

    assert checked(fn) == 2


def product(x):
    out = x.new_empty(3, 2, 2).zero_()
    torch.mm(x.view(2, 4), x.view(2, 4).t(), out=out[1])
    return torch.sum(out, 0, out=x.new_empty(2, 2))


REPLAYED = {
    "a cast and other views": lambda x: copy(x.new_empty(8), x[:]).double().view(torch.int64).view(2, 4).t(),
    "a result in another shape": lambda x: copy(x.new_empty(8), x[:]).view(torch.int32).view(2, 4).t(),
    "a hidden copy": lambda x: copy(x.new_empty(8), x.view(2, 4).t().reshape(8)),
    "part of an allocation": lambda x: copy(x.new_empty(8), x[:])[1:],
    "a sort of a part": lambda x: x[2:6].sort(stable=True)[0],
    "a fill in a view's dtype": lambda x: x.view(torch.int32).new_full((3,), 7),
    "a product into a view": product,
    "two results": lambda x: (y := copy(x.new_empty(8), x[:]), None, y.view(2, 4)[1].clone()),
}


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_plain_ops_on_views_are_replayed(name, context):
    starts = iter(range(0, 20, 4))
    with context():
        assert checked(REPLAYED[name], lambda: (torch.rand(24).narrow(0, next(starts), 8),)) == 2


def test_a_large_call_is_not_held_on_to(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_HELD", 40)
    assert checked(lambda x: copy(x.new_empty(8), x[:])) == 2
    assert checked(lambda x: copy(x.new_empty(8), x.clone())) == 5


def test_patience_puts_watching_off():
    assert checked(lambda x: x.clone(), calls=9, patience=3) == 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: copy(x.new_empty(8), x[:]).mul_(2),
        lambda x: copy(x.new_empty(4), x[4:] if x[0] > 0.5 else x[:4]),
        lambda x: x.clone().copy_(OUTSIDE),
        lambda x: copy(x.new_empty(8), OUTSIDE),
        lambda x: x.view(torch.int16).clone(),
        lambda x: x.view(2, 4).mm(x.view(4, 2)),
    ],
    ids=["another op", "a choice by value", "an op on another tensor", "a launch on one", "halves", "autocast's"],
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


def test_arguments_that_overlap_out_take_the_long_way():
    ran = []
    quick = replay.replayed(lambda x, y, *, out: (ran.append(1), (out.copy_(y.clone()), ""))[1])
    for _ in range(3):
        out = torch.empty(4)
        assert quick(torch.rand(4), torch.rand(4), out=out)[0] is out
    assert len(ran) == 2
    quick(torch.rand(4), out, out=out)
    assert len(ran) == 3
