"""A plan must not go past what has changed around a call, and making one must not disturb the program."""

import gc
import signal
import threading
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samebits.ops._core.native import native
from samebits.runtime import building, dispatch, usage
from samebits.runtime.plans import launcher
from tests.harness import assert_same_bits, counting, overridden
from tests.runtime.plans.ops import as_op


def after(earlier, call):
    """The call's result or error, from Python alone and then where the earlier calls have left plans."""
    found = []
    with overridden(across="batches"):
        for enabled in (False, True):
            launcher.reset(enabled=enabled)
            for _ in range(3):
                earlier()
            try:
                found.append(call())
            except RuntimeError as error:
                found.append(str(error))
    return found


def product(dtype=torch.float32):
    a, b = torch.randn(5, 8, dtype=dtype), torch.randn(8, 7, dtype=dtype)
    return lambda: torch.einsum("ij,jk->ik", a, b)


def test_autocast_to_another_type_is_followed(plans):
    call = torch.inference_mode()(product(torch.bfloat16))
    expected, found = after(*(torch.autocast("cpu", dtype)(call) for dtype in (torch.bfloat16, torch.float16)))
    assert expected.dtype == torch.float16
    assert_same_bits(found, expected)


def test_a_dual_level_is_followed_where_no_argument_has_a_tangent(plans):
    query, value = torch.randn(2, 3, 9, 16), torch.randn(2, 3, 9, 8)

    def attend():
        return functional.scaled_dot_product_attention(query, query, value)

    expected, found = after(attend, forward_ad.dual_level()(attend))
    assert plans["aten::scaled_dot_product_attention", None]
    assert_same_bits(found, expected)


def test_a_view_stays_one_to_autograd(plans):
    call = torch.no_grad()(product())
    expected, found = after(call, lambda: call().mul_(torch.ones(7, requires_grad=True)))
    assert "A view was created in no_grad mode" in expected and found == expected


def test_a_composites_plan_does_not_go_past_a_later_layer_on_mm(plans):
    call, seen = torch.inference_mode()(product()), []

    def watching(below):
        return lambda *args: seen.append(1) or below(*args)

    with overridden(across="batches"):
        stack, kernel = dispatch._stacks["mm", "CPU"], dispatch._kernels["mm", "CPU"]
        layers = [*stack.layers]
        try:
            call(), call(), call()
            assert plans["aten::einsum", None] or not isinstance(kernel, launcher.Front)
            dispatch.override("mm", "CPU", watching, "audit")
            call(), call(), call(), call()
        finally:
            stack.layers[:], dispatch._kernels["mm", "CPU"] = layers, kernel
            dispatch._register([("mm", "CPU")])
    assert len(seen) == 4


def test_a_function_mode_sees_none_of_our_own_calls(plans):
    seen, x = [], torch.randn(3, 3)

    class Listing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    script = torch.jit.CompilationUnit("def square(x):\n    return x.mm(x)\n")
    with overridden(across="batches") as ran, Listing():
        seen.clear()
        for _ in range(4):
            script.square(x)
        assert not seen
    assert ran["mm"] == 4


def interrupted(interrupt):
    """Calls an op whose dry run is interrupted."""
    op, real = as_op(lambda x: (type(x) is torch.Tensor or interrupt(), x.clone())[1])
    for _ in range(4):
        op(torch.ones(3))
    assert len(real) == 2


def save(into):
    usage.count("saved", "saved")
    into.append(native(torch.zeros, 2, dtype=torch.int64, device=torch.device("cpu")).add(1).tolist())


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def test_a_signals_handler_can_use_torch_during_a_dry_run(plans, on_signal):
    saved = []
    on_signal(lambda *_: save(saved))
    with counting() as ran:
        interrupted(lambda: signal.raise_signal(signal.SIGUSR1))
    assert saved == [[1, 1]] and ran["saved"] == 1


def test_a_dry_run_does_not_swallow_a_handlers_error(plans, on_signal):
    def stop(number, frame):
        raise TimeoutError

    on_signal(stop)
    with pytest.raises(TimeoutError):
        interrupted(lambda: signal.raise_signal(signal.SIGUSR1))


def test_a_finalizer_can_use_torch_during_a_dry_run(plans):
    saved = []

    class Garbage:
        def __del__(self):
            save(saved)

    def collect():
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        gc.collect(1)

    interrupted(collect)
    assert saved == [[1, 1]]


def test_entering_the_mode_again_starts_no_second_builder():
    background = mock.Mock(building.Background, **{"ready.return_value": None, "failure.return_value": None})
    with mock.patch.multiple(launcher, _library=None, _enabled=True, _started=False, _background=lambda: background):
        assert [launcher.attach_all() for _ in range(3)] == ["it is being built"] * 3
    assert background.start.call_count == 1


def test_entering_the_mode_leaves_the_kernel_that_another_thread_may_be_calling(plans):
    with mock.patch.multiple(launcher, _library=None, _enabled=False):
        (mine, _), (theirs, _) = as_op(lambda x: x.clone()), as_op(lambda x: x.clone())
        mine(torch.ones(1))
        (thread := threading.Thread(target=theirs, args=[torch.ones(1)])).start()
        thread.join()
    launcher.attach_all()
    assert [launcher._fronts[op.name(), "CPU"].handle is None for op in (mine, theirs)] == [False, True]
