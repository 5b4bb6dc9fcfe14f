"""Plans against Python, on every op's samples: a plan made at some sizes must do what Python does at any others."""

import ctypes
import re
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from samebits.ops._core import backend
from samebits.ops._core.draws import Draw
from samebits.runtime import driver
from samebits.runtime.plans import launcher, recording
from samebits.runtime.plans.functions import functions
from tests.harness import DEVICES, assert_same_bits, counting, overridden
from tests.samples import ANY_SHAPE, Sizes, full_sized, on_gpu, output

CHANGING = {name: sample for name, sample in ANY_SHAPE.items() if sample.op}
LARGE = {name: x for name, x in full_sized("indexing", "sparse", "sampling").items() if "to_dense" not in name}
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


# Their host code calls ops of PyTorch's that a plan lacks, or they are no op at the dispatcher.
IN_PYTHON = ("ctc_loss", "fused_cross_entropy in", "linear_cross", "median", "gated_delta", "mamba2")
# A draw moves its generator.
IN_PYTHON += ("hardware random ",)
# What call.h puts in a call's kind, and what reads no state.
KNOWN_TO_THE_LAUNCHER = {
    *("is_grad_enabled", "_current_graph_task_id", "_is_fwd_grad_enabled", "_current_autograd_node"),
    *("_get_deterministic_algorithms", "_get_deterministic_algorithms_warn_only", "_get_fp32_precision_getter"),
    *("_get_cudnn_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_flash_sdp_enabled", "_get_math_sdp_enabled"),
    *(
        "_dispatch_tls_is_dispatch_key_excluded",
        "_len_torch_dispatch_stack",
        "set_code_exec_strategy",
        "raw_repr",
        "promote_types",
    ),
    *("_are_functorch_transforms_active", "_is_tracing", "_get_dispatch_mode", "is_autocast_enabled", "_is_view"),
    *("_push_on_torch_function_stack", "_pop_torch_function_stack", "_peek_should_skip_torch_function"),
    "_is_any_autocast_enabled",
    *(function.__name__ for function in functions),
}


@pytest.fixture
def read(monkeypatch):
    """The names of torch's C functions that a dry run called on its way to a plan."""
    names, plan = set(), recording.Recording.plan

    def watched(*args):
        called = set()

        def note(frame, event, function):
            if event == "c_call" and str(function.__module__).startswith("torch"):
                called.add(function.__name__)

        sys.setprofile(note)
        try:
            found = plan(*args)
        finally:
            sys.setprofile(None)
        names.update(() if found.left_to_python else called)
        return found

    monkeypatch.setattr(recording.Recording, "plan", watched)
    return names


def both_ways(run):
    """The result and the count of mechanisms, first from Python alone and then from plans."""
    found = []
    for enabled in (False, True, True, True):
        launcher._library.shared.enabled = enabled
        with counting() as ran:
            found.append((run(), ran))
    return found[0], found[-1]


@pytest.fixture
def launches(monkeypatch):
    """Triton's kernels do nothing but list their launches, whoever makes them."""
    launch = pytest.importorskip("samebits.ops._core.kernels.launch")
    seen, alive = [], []

    def load(kernel, key, programs, warps, args):
        are_tensors = [isinstance(x, torch.Tensor) for x in kernel.arguments(args)]

        def note(programs, _, values):
            given = [values[at] % 64 if is_tensor else values[at] for at, is_tensor in enumerate(are_tensors)]
            seen.extend([(kernel, key, programs, given)] * bool(programs))

        alive.append(ENTRY(note))
        kernel._loaded[key] = driver.Loaded(note, (ctypes.cast(alive[-1], ctypes.c_void_p).value,))
        undo.callback(kernel._loaded.pop, key)
        kernel(programs, warps, *args)

    monkeypatch.setattr(launch.Kernel, "_launch_slowly", load)
    monkeypatch.setattr(launch, "current_device", lambda: -1)
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    monkeypatch.setattr(backend, "has_kernels", lambda tensor: True)
    with ExitStack() as undo:
        yield seen


@pytest.mark.parametrize("name", CHANGING)
def test_plans_make_the_launches_of_python_at_any_size(name, plans, launches, read):
    sample = CHANGING[name]
    if sample.op == "embedding_bag_backward":
        pytest.skip("PyTorch's forward pass on a CPU follows the result of a scatter")

    def run():
        launches.clear()
        result = call()
        layouts = [(x.dtype, x.shape, x.stride()) for x in tree_leaves(result) if not x.is_sparse]
        return [*launches], layouts

    for seed in range(6):
        call = Sizes(seed, any_width=seed > 3, scale=0.3).build(sample, Draw(sample.name, "cpu"))
        with overridden(across=sample.across):
            expected, found = both_ways(run)
        assert found == expected and expected[0][0]
    assert name.startswith(IN_PYTHON) or any(why is None for _, why in plans), plans
    assert read <= KNOWN_TO_THE_LAUNCHER


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHANGING)
def test_plans_give_the_bits_of_python_at_any_size(name, device, plans):
    sample = CHANGING[name]
    if (device, sample.across) == ("cpu", "runs"):
        pytest.skip("references serve these")
    for seed in range(4):
        call = Sizes(seed, scale=0.3 if device == "cpu" else 1).build(sample, Draw(sample.name, device))
        with overridden(across=sample.across):
            (expected, counted), (found, ran) = both_ways(lambda: output(call))  # noqa: B023
        assert_same_bits(found, expected)
        assert ran == counted


def flipped(index):
    return index[:, :1].flip(0).expand_as(index) if 0 in index.stride() else index.flip(0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LARGE if not re.search("bag|roi|huge", name)])
def test_a_plan_reads_each_calls_own_arguments(name, plans):
    from samebits.ops._core.kernels.launch import Kernel

    fn, *args = on_gpu(LARGE[name])
    negated = [x if x.layout != torch.strided else -x if x.is_floating_point() else flipped(x) for x in args]
    launches = mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__)
    with overridden():
        with launches as from_python:
            expected = fn(*negated)
        fn(*args), fn(*args), fn(*args)
        with launches as later:
            found = fn(*negated)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert_same_bits(ours, theirs)
    assert from_python.called and not later.called, plans
