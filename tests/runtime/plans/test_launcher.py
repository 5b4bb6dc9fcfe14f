"""What the launcher serves, what it passes on to PyTorch, and what it leaves to Python."""

import gc
import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import samebits
from samebits.ops._core.native import native
from samebits.ops.matmul.ops import multiply
from samebits.runtime import dispatch, level
from samebits.runtime.level import Level
from samebits.runtime.plans import launcher
from samebits.runtime.plans.sizes import needs_python
from tests.harness import counting, overridden
from tests.runtime.plans.ops import as_op

OUTSIDE = torch.rand(8)


def in_python(function, make=lambda: torch.rand(8), calls=6):
    """How many calls ran the function itself. All must give its result, and be counted."""
    op, real = as_op(function)
    with counting() as ran:
        for x in (make() for _ in range(calls)):
            torch.testing.assert_close(op(x), function(x), rtol=0, atol=0, check_stride=True)
    assert ran["test"] == calls
    return len(real)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_one_plan_serves_every_size(context, plans):
    def function(x):
        out = x.new_empty(2, x.size(0), x.size(0)).zero_()
        torch.mm(x.view(-1, 1), x.view(1, -1), out=out[1])
        return torch.sum(out, 0, out=x.new_empty(out.shape[1:])).t()

    sizes = iter(range(2, 99))
    with context():
        assert in_python(function, lambda: torch.rand(next(sizes)), calls=50) == 2


def _noted(x):
    needs_python("a side effect")
    return x.clone()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().mul_(2),
        lambda x: (x[4:] if x[0] > 0.5 else x[:4]).clone(),
        lambda x: x.clone().copy_(OUTSIDE),
        lambda x: x.view(torch.int16).clone(),
        lambda x: x[1:],
        lambda x: x.new_full((1,), {8: 1}[x.size(0)]),
        lambda x: native(torch.Tensor.clone, x),
        _noted,
    ],
    ids=["another op", "a choice by value", "a stored tensor", "halves", "a view", "a cache", "native", "declared"],
)
def test_anything_else_is_left_to_python(function, plans):
    assert in_python(function) == 6
    assert [why is None for _, why in plans] == [False]


def test_a_dry_run_that_takes_another_turn_gives_no_plan(plans):
    def by_type(x):
        return multiply("mm", x[None], x[:, None])[0] if type(x) is torch.Tensor else x.new_zeros(1, 1)

    assert in_python(by_type) == 6
    assert "other than the real call's" in str(plans)


def test_making_a_plan_keeps_no_tensor_alive(plans):
    op, real = as_op(lambda x: x.clone())
    gc.disable()
    try:
        kept = [weakref.ref(y) for x in map(torch.rand, (3, 4, 5)) for y in (x, op(x))]
        real.clear()
        assert plans and not any(each() is not None for each in kept)
    finally:
        gc.enable()


def test_a_dry_run_draws_no_random_number(plans):
    op, _ = as_op(lambda x: torch.rand(3))
    torch.manual_seed(0)
    found = torch.cat([op(OUTSIDE) for _ in range(4)])
    torch.manual_seed(0)
    assert plans and torch.equal(found, torch.cat([torch.rand(3) for _ in range(4)]))


def test_defaults_numbers_and_overlap_each_get_their_own_plan(plans):
    def function(x, y, count=2, fill=1.0):
        return x.new_full((count + dispatch.shares_storage(x, y),), fill)

    op, real = as_op(function, "(Tensor x, Tensor y, SymInt count=2, float fill=1.0) -> Tensor")
    x, y = torch.rand(4), torch.rand(4)
    for _ in range(3):
        real.clear()
        for args in ((x, y), (x, y, 3), (x, y, 7), (x, x[1:], 3), (x, y, 2, 0.0), (x, y, 2, -0.0), (x.double(), y)):
            assert repr(op(*args)) == repr(function(*args))
    assert not real


def test_a_number_that_changes_with_every_call_makes_few_plans(plans):
    op, _ = as_op(lambda x, fill: x.new_full((), fill), "(Tensor x, float fill) -> Tensor")
    assert all(op(OUTSIDE, float(step // 2)) == step // 2 for step in range(6000))
    assert 0 < plans.total() < 300


def test_plans_follow_the_level_and_the_tf32_switch(plans, restored_precision):
    op, real = as_op(
        lambda x: x.new_full((), level.current + 10 * (torch.backends.cuda.matmul.fp32_precision == "tf32"))
    )
    for _ in range(3):
        real.clear()
        assert op(OUTSIDE) == Level.OFF
        with samebits.reproducible():
            assert op(OUTSIDE) == Level.RUNS
        with samebits.reproducible(precision="tf32"):
            assert op(OUTSIDE) == Level.RUNS + 10
    assert not real


def python_frames(call):
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames[1:]


def test_a_call_that_is_pytorchs_enters_no_python(plans):
    index = torch.tensor([2, 0])
    with overridden() as ran:
        assert python_frames(lambda: OUTSIDE.index_select(0, index))
        OUTSIDE.index_select(0, index)
        longer = index.repeat(9)
        assert not python_frames(lambda: OUTSIDE.index_select(0, longer))
        with pytest.raises(IndexError):
            OUTSIDE.index_select(0, index + 9)
    assert not ran and not python_frames(lambda: OUTSIDE.clone().index_add_(0, index, OUTSIDE[:2]))


def test_tensors_with_more_to_them_are_left_to_python(plans):
    op, real = as_op(lambda x: x.clone())
    plain = torch.rand(3, dtype=torch.complex64)
    for _ in range(3):
        real.clear()
        op(plain)
        with torch._C._AutoDispatchBelowAutograd():
            op(plain)
    assert not real
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(plain, plain)
        with torch._C._AutoDispatchBelowAutograd():
            op(dual)
    assert len(real) == 1 and torch.equal(op(plain.conj()), plain.conj())


def test_a_kernel_that_another_library_put_on_top_stays_there(plans):
    op, _ = as_op(lambda x: x.clone())
    front = launcher._fronts[op.name(), "CPU"]
    launcher._library.c.detach(front.handle)
    front.handle = None  # as before the launcher is built
    ours, theirs = torch.library.get_kernel(op, "CPU"), torch.library.Library("planned", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        theirs.impl(op, lambda keys, x: ours.call_boxed(keys, x) + 1, "CPU", with_keyset=True, allow_override=True)
    assert all(torch.equal(op(OUTSIDE), OUTSIDE + 1) for _ in range(5)) and front.handle is None


def test_threads_and_forks_share_plans(plans):
    op, real = as_op(lambda x: x[x.size(0) % 5 :].to(torch.float64))

    def works(seed):
        return all(torch.equal(op(x), x[len(x) % 5 :].double()) for x in map(torch.rand, range(5 + seed, 400)))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(works, range(8)))
    assert len(real) < 100
    if not (child := os.fork()):
        os._exit(works(0) + 6)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


SCRIPT = """
import sys, time, torch, samebits
from samebits.runtime.plans import launcher
samebits.set_seed(0, across="batches")
x, end = torch.randn(9, 33), time.monotonic() + float(sys.argv[1])
found = {samebits.digest(x @ x.T) for _ in range(300)}
while not launcher.made and time.monotonic() < end:
    time.sleep(0.002)
    x @ x.T
print(*found | {samebits.digest(x @ x.T)}, bool(launcher.made), launcher.attach_all())
"""


def test_it_is_built_in_the_background_and_without_a_compiler_python_gives_the_same_bits(tmp_path, plans):
    # Hands over the library that this process has, late, to spare a second build.
    slow = tmp_path / "c++"
    slow.write_text(
        f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\nsleep 1\ncp "{launcher._library.c._name}" "$2"\n'
    )
    slow.chmod(0o755)

    def run(compiler, seconds):
        environ = os.environ | {"CXX": compiler, "XDG_CACHE_HOME": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", SCRIPT, seconds], env=environ, capture_output=True, text=True)
        assert not done.stderr
        return done.stdout.strip().split(maxsplit=2)

    digest, *rest = run("no-such-compiler", "0")
    assert rest == ["False", "there is no compiler, or no cache that can be written"]
    assert run(str(slow), "60") == [digest, "True", "None"]
