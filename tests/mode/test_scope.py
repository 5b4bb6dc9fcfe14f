import asyncio
import os
import random
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch._inductor.config

import samebits
from samebits.mode import stack
from samebits.runtime import flags, level
from samebits.runtime.flags import Flags


def draw():
    return random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), torch.rand(1).item()


def everything():
    numpy = np.random.get_state()
    generators = random.getstate(), numpy[1].tolist(), numpy[2:], torch.get_rng_state().tolist()
    hooks = sys.excepthook, threading.excepthook, traceback.TracebackException.__init__, list(warnings.filters)
    return generators, Flags.current(), level.current, torch.get_num_threads(), dict(os.environ), hooks


def test_one_seed_gives_one_stream():
    def under(seed):
        with samebits.reproducible(seed):
            return draw()

    assert draw() != draw()
    assert under(3) == under(np.int64(3))
    assert all(a != b for a, b in zip(under(3), under(4), strict=True))
    assert under(2**64 - 1) == under(2**64 - 1)
    random.seed(3), np.random.seed(3), torch.manual_seed(3)
    assert draw() == under(3)


def test_flags_inside():
    threads = torch.get_num_threads() + 1
    with samebits.reproducible(threads=threads):
        assert samebits.is_enabled() and level.current
        assert torch.are_deterministic_algorithms_enabled() and torch._inductor.config.deterministic
        with ThreadPoolExecutor() as other_thread:
            assert other_thread.submit(Flags.current).result() == Flags.current()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
        assert not torch.utils.deterministic.fill_uninitialized_memory
        assert torch.get_num_threads() == threads
        with samebits.reproducible(fill_memory=True):
            assert torch.empty(9).isnan().all()
    assert not samebits.is_enabled()


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nested_blocks_restore_everything(error, restored_precision):
    draw()
    # It also sets cuDNN's TF32 switches, which then stop following their parent.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        before = everything()
        try:
            with samebits.reproducible(1, threads=torch.get_num_threads() + 1):
                draw()
                outer = everything()
                with samebits.reproducible(2, warn_only=True, fill_memory=True, threads=1):
                    draw()
                assert everything() == outer
                if error:
                    raise error
        except (ValueError, KeyboardInterrupt):
            assert error
        assert everything() == before


def test_deterministic_false_only_seeds_and_suspends_an_outer_block():
    flags, environ = Flags.current(), dict(os.environ)
    with samebits.reproducible(5, deterministic=False):
        assert (Flags.current(), dict(os.environ), samebits.is_enabled()) == (flags, environ, False)
        first = draw()
    with samebits.reproducible():
        with samebits.reproducible(5, False):
            assert (Flags.current(), level.current, samebits.is_enabled(), draw()) == (flags, False, False, first)
        assert samebits.is_enabled() and level.current


def test_the_decorator_is_reentrant():
    @samebits.reproducible(7)
    def descend(depth):
        """Doc."""
        first = draw()
        return [first, *(descend(depth - 1) if depth else []), draw()]

    before = everything()
    values = descend(2)
    assert len(set(values[:3])) == len(set(values[3:])) == 1 and values[0] != values[-1]
    assert (everything(), descend.__doc__) == (before, "Doc.")


def test_one_object_nests_in_itself():
    mode, before = samebits.reproducible(7), everything()
    with mode:
        with mode:
            inner = draw()
        assert draw() == inner
    assert everything() == before


def test_decorated_generators_and_coroutines_run_under_the_mode():
    @samebits.reproducible()
    def generator():
        yield samebits.is_enabled()

    @samebits.reproducible()
    async def coroutine():
        await asyncio.sleep(0)
        return samebits.is_enabled()

    assert list(generator()) == [True] and asyncio.run(coroutine())
    assert not samebits.is_enabled()


def test_blocks_of_two_threads_may_end_in_any_order():
    before = everything()
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with samebits.reproducible(2):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    with samebits.reproducible(1):
        thread.start()
        entered.wait()
    still_on = samebits.is_enabled() and torch.are_deterministic_algorithms_enabled()
    may_leave.set()
    thread.join()
    assert still_on and everything() == before


def test_set_seed_lasts_until_the_enclosing_block_ends():
    before = everything()
    with samebits.reproducible(1, warn_only=True):
        for _ in range(50):
            samebits.set_seed(9)
        first = draw()
        assert torch.is_deterministic_algorithms_warn_only_enabled() and len(stack._scopes) == 2
    assert everything() == before
    with samebits.reproducible(9):
        assert draw() == first


def test_in_a_fresh_process_entering_is_light_and_set_seed_lasts(tmp_path):
    code = """
import os, sys, threading, torch, samebits
os.environ["PYTHONHASHSEED"] = "5"
def starts_cuda():
    raise SystemExit("the mode asked the CUDA runtime, after which a forked child can't use the GPU")
available, torch.cuda.is_available = torch.cuda.is_available, starts_cuda
with samebits.reproducible(warn_only=True, run_dir=sys.argv[1]):
    assert "torch._inductor" not in sys.modules
    torch.cuda.is_available = available
    import torch._inductor.config as inductor
    assert inductor.deterministic
assert not inductor.deterministic and "TORCHINDUCTOR_DETERMINISTIC" not in os.environ
samebits.set_seed(1, deterministic=False)
assert not samebits.is_enabled()
samebits.set_seed(11)
assert samebits.is_enabled() and torch.initial_seed() == 11
def unpool():
    native = sys.modules["samebits.ops._core.native"].native  # as for an op that we don't serve
    native(torch.nn.functional.max_unpool1d, torch.ones(1, 1, 2), torch.zeros(1, 1, 2).long(), 2)
unpool()
"""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, env=environ)
    assert done.returncode == 1 and done.stderr.count("pass warn_only=True to samebits.reproducible()") == 1, (
        done.stderr
    )
    assert done.stderr.count("PYTHONHASHSEED=5 comes too late") == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed must be from 0 to 18446744073709551615, not -1"),
        ({"seed": 2**64}, ValueError, "not 18446744073709551616"),
        ({"seed": None}, TypeError, "seed must be an integer .* not None"),
        ({"seed": 1.5}, TypeError, "not 1.5"),
        ({"seed": True}, TypeError, "not True"),
        ({"seed": print}, TypeError, "needs its parentheses"),
        ({"deterministic": "no"}, TypeError, "deterministic must be True or False, not 'no'"),
        ({"threads": 0}, ValueError, "threads must be from 1"),
        ({"run_dir": 3}, TypeError, "run_dir .* not 3"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        samebits.reproducible(**arguments)


def test_a_call_that_is_never_entered_warns():
    with pytest.warns(samebits.SamebitsWarning, match="never entered"):
        samebits.reproducible(1)


def test_undoing_the_mode_from_inside_is_reported(monkeypatch):
    monkeypatch.setattr("samebits.mode.findings._said", set())
    with pytest.warns(samebits.SamebitsWarning) as caught, samebits.reproducible():
        flags._set_cudnn_benchmark(True)  # as native code could
        os.environ["MAMBA_DETERMINISTIC"] = "0"
    text = " ".join(str(warning.message) for warning in caught)
    assert "cudnn.benchmark on" in text and "MAMBA_DETE" in text


def test_undoing_the_mode_after_set_seed_is_reported(monkeypatch):
    monkeypatch.setattr("samebits.mode.findings._said", set())
    with pytest.warns(samebits.SamebitsWarning, match="Native code switched"), samebits.reproducible():
        samebits.set_seed(1)
        flags._set_algorithms(False)


def test_autocast_double_backward_and_compile():
    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.nn.functional.dropout(x @ x).float()[torch.tensor([0, 0, 2])].square().sum()

    def gradients(loss):
        x = torch.randn(4, 4, requires_grad=True)
        (first,) = torch.autograd.grad(loss(x), x, create_graph=loss is step)
        return torch.autograd.grad(first.square().sum(), x)[0] if loss is step else first

    for loss in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        under = samebits.reproducible(1)(gradients)
        assert torch.equal(under(loss), under(loss))
        assert not torch.equal(gradients(loss), gradients(loss))

    entered_while_compiled = torch.compile(samebits.reproducible(1)(lambda x: x + torch.rand(3)), backend="aot_eager")
    assert torch.equal(entered_while_compiled(torch.ones(3)), entered_while_compiled(torch.ones(3)))
    assert not samebits.is_enabled()


def test_a_waiting_cuda_seed_is_put_back_without_starting_cuda():
    if torch.cuda.is_initialized():
        pytest.skip("CUDA has already started in this process")
    torch.manual_seed(5)
    waiting, queued = list(torch.cuda._lazy_seed_tracker.get_calls()), list(torch.cuda._queued_calls)
    with samebits.reproducible(6):
        assert torch.cuda._lazy_seed_tracker.get_calls() != waiting
        torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))
    assert torch.cuda._lazy_seed_tracker.get_calls() == waiting and torch.cuda._queued_calls == queued
    assert not torch.cuda.is_initialized()
