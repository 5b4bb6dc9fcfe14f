"""Entering and leaving the mode, again and again, while other threads run ops."""

import gc
import itertools
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import samebits
from samebits.runtime import level
from tests.harness import counting
from tests.mode.test_scope import everything

SCOPES = 10_000
# Whole numbers, so that the sums are the same under the mode and outside it.
ROWS, INDEX = torch.arange(48.0).view(12, 4), torch.arange(12) % 3
SUMS = ROWS.view(4, 3, 4).sum(0)


def adding():
    assert torch.equal(torch.zeros(3, 4).index_add_(0, INDEX, ROWS), SUMS)


def differentiating():
    table = torch.zeros(3, 4, requires_grad=True)
    table[INDEX].backward(ROWS)
    assert torch.equal(table.grad, SUMS)


def entering():
    with samebits.reproducible(1):
        assert samebits.is_enabled() and level.current and torch.are_deterministic_algorithms_enabled()
        adding()


@pytest.fixture
def less_overhead(monkeypatch):
    """With each seed torch formats the stack three times, and each collection would go through all of pytest's heap."""
    for backend in (torch.cuda, torch.xpu, torch.mtia):
        monkeypatch.setattr(backend, "traceback", SimpleNamespace(format_stack=list), raising=False)
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.thorough
def test_ten_thousand_scopes_beside_other_threads(less_overhead):
    done, calls, blocks = threading.Event(), Counter(), []

    def repeat(work):
        while not done.wait(0.03):
            work()
            calls[work] += 1

    def come_and_go():
        # A fast machine is done before the other threads have had many turns.
        enough = lambda scope: scope >= SCOPES and all(calls[work] > 50 for work in works)  # noqa: E731
        for scope in itertools.takewhile(lambda scope: not enough(scope), range(20 * SCOPES)):
            with samebits.reproducible(scope):
                assert samebits.is_enabled() and level.current and torch.are_deterministic_algorithms_enabled()
            if scope in (SCOPES // 2, SCOPES - 1):
                gc.collect()
                blocks.append(sys.getallocatedblocks())

    before, works = everything(), (adding, differentiating, entering)
    with mock.patch.object(level, "all_on_cpu", True), counting() as ran, ThreadPoolExecutor(len(works) + 1) as pool:
        others = [pool.submit(repeat, work) for work in works]
        try:
            pool.submit(come_and_go).result()
        finally:
            done.set()
    for other in others:
        other.result()
    assert everything() == before and not samebits.is_enabled()
    assert blocks[1] - blocks[0] < SCOPES / 4
    assert min(calls[work] for work in works) > 50
    # Some of the other threads' calls met the mode, and some did not.
    assert calls[entering] < ran["index_add"] < calls[entering] + calls[adding]
