import threading
import time
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import is_multithreading_enabled, set_multithreading_enabled

import samebits


@pytest.mark.parametrize("before", [True, False])
def test_the_switch_follows_the_innermost_block(before):
    with set_multithreading_enabled(before):
        with samebits.reproducible():
            assert not is_multithreading_enabled()
            with samebits.reproducible(deterministic=False):
                assert is_multithreading_enabled() == before
            samebits.set_seed(1)
            assert not is_multithreading_enabled()
        assert is_multithreading_enabled() == before


def test_blocks_that_overlap_on_one_thread():
    first, second = samebits.reproducible(1), samebits.reproducible(2)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = is_multithreading_enabled()
    second.__exit__(None, None, None)
    assert not between and is_multithreading_enabled()


def test_each_thread_gets_its_own_switch_back():
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    def other():
        with samebits.reproducible(2):
            entered.set()
            may_leave.wait()
            seen.append(is_multithreading_enabled())
        seen.append(is_multithreading_enabled())

    thread = threading.Thread(target=other)
    with samebits.reproducible(1):
        thread.start()
        entered.wait()
    seen.append(is_multithreading_enabled())
    may_leave.set()
    thread.join()
    assert seen == [True, False, True]


@pytest.mark.gpu
def test_a_graph_across_devices_adds_in_one_order():
    x = torch.randn(1000, requires_grad=True)

    def gradient(slow):
        """Two of three branches are on the CPU. Where the GPU's falls among them decides the rounding."""
        branches = {"gpu": x.cuda() * 3, "cpu": x * 0.1, "other": x * 0.7}
        branches[slow].register_hook(lambda _: time.sleep(0.2))
        sums = [branch.square().sum() for branch in branches.values()]
        return torch.autograd.grad(sums, x)[0].numpy().tobytes()

    for context, distinct in ((nullcontext(), 2), (samebits.reproducible(), 1)):
        with context:
            gradient("gpu")  # loads the kernels
            assert len({gradient("gpu"), gradient("other")}) == distinct
