import functools
import gc
import itertools
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from samebits import SamebitsError, probe
from samebits.runtime.flags import Flags
from samebits.tools.probe import probing
from samebits.values import contents
from samebits.values.copies import Copy
from tests.harness import same_bytes


def cycling(*values):
    """Stands in for a kernel that varies: its state is out of the probe's reach."""
    stream = itertools.cycle(values)
    return lambda: next(stream)


def noisy_gradient():
    factor = cycling(1.0, 1 + 2**-20)

    def forward(x):
        y = x * 1
        y.register_hook(lambda gradient: gradient * factor())
        return y

    return forward


def test_a_steady_call_is_never_called_deterministic():
    result = probe(torch.mv, torch.randn(5, 5), torch.randn(5))
    assert (result.distinct, result.runs, result.max_ulps, result.cpu) == (1, 50, 0, None)
    assert str(result) == "no variation seen in 50 runs\n  control, planted noise: seen"


def test_counts_distinct_outputs_and_says_where_and_how_far():
    value = cycling(1.0, 1 + 2**-23, 1.0, 1 + 2**-21)
    result = probe(lambda x: {"steady": x, "sum": [x * value()]}, torch.ones(3), runs=9)
    assert (result.distinct, result.max_ulps, result.max_abs) == (3, 4, 2**-21)
    assert str(result) == (
        "varies: 3 distinct outputs in 9 runs, up to 4 ulps (4.8e-07) apart\n"
        "  differs at: result['sum'][0]\n"
        "  PyTorch neither warned nor raised\n"
        "  control, planted noise: seen"
    )


@pytest.mark.parametrize(
    ("values", "distinct"),
    [
        ([torch.tensor(torch.nan)] * 2, 1),
        ([torch.tensor(0.0), torch.tensor(-0.0)], 2),
        ([torch.zeros(0), torch.zeros(1), torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int()], 5),
        ([None, torch.ones(1), [torch.ones(1)], True, 1, 1.0], 6),
    ],
)
def test_byte_for_byte(values, distinct):
    assert probe(cycling(*values), runs=12).distinct == distinct


def test_an_output_buffer_that_is_reused():
    buffer = torch.zeros(2)
    assert probe(lambda: buffer.add_(1), runs=4).distinct == 4


def test_in_place_calls_that_return_nothing():
    x, step = torch.zeros(3), cycling(1, 2)

    def add(_, target, amount):
        target["x"].add_(amount())

    assert probe(add, 0, {"x": x}, lambda: 1, runs=4).distinct == 1
    result = probe(add, 0, {"x": x}, step, runs=4)
    assert (result.distinct, result.differing) == (2, ("args[1]['x']",))
    assert not x.any()


def test_a_write_that_only_some_runs_make():
    step = cycling(0, 1)
    assert probe(lambda x: x.add_(step()).numel(), torch.zeros(3), runs=4).distinct == 2


@pytest.mark.parametrize("leaf", [True, False])
def test_gradients_left_on_the_arguments(leaf):
    source, forward = torch.ones(3, requires_grad=True), noisy_gradient()
    x = source if leaf else source * 2
    assert probe(lambda x: x.square().sum().backward(), x, runs=4).distinct == 1
    assert probe(lambda x: forward(x).sum().backward(), x, runs=4).distinct == 2
    assert source.grad is None


def test_backward_option():
    x, weight, forward = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True), noisy_gradient()
    assert probe(forward, x, runs=4).distinct == 1
    assert probe(lambda x: {"y": x * weight, "s": x.to_sparse()}, x, runs=4, backward=True).distinct == 1
    assert probe(lambda x: [forward(x) * weight], x, runs=4, backward=True).differing == ("args[0].grad",)
    assert (x.grad, weight.grad) == (None, None)
    with pytest.raises(ValueError, match="no argument requires grad"):
        probe(torch.sin, torch.ones(1), backward=True)
    with pytest.raises(SamebitsError, match="nothing that the call returns requires grad"):
        probe(torch.argmax, x, backward=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: (net, x),
        lambda net, x: (net.forward, x),
        lambda net, x: (functools.partial(net, input=x),),
        lambda net, x: (lambda net, x: net(x).sum().backward(), net, x),
        lambda net, x: (x.mul_, 2),
        lambda net, x: (functools.partial(torch.add, other=1, out=x), x),
    ],
)
def test_modules_and_bound_arguments_are_fresh_each_run(call):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(8, 4)
    before = Copy((net, x)).value
    assert probe(*call(net, x), runs=3).distinct == 1
    assert same_bytes((net, x), before)


def test_every_run_draws_the_callers_next_numbers_and_leaves_them_undrawn():
    generators, seen = (torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)), []

    def draw(ours, numpys, pythons):
        own = torch.rand(1, generator=ours).item(), numpys.random(), pythons.random()
        seen.append((torch.rand(1).item(), np.random.normal(), random.random(), *own))
        return seen[-1]

    assert probe(draw, *generators, runs=3).distinct == 1
    assert draw(*generators) == seen[0]
    assert draw(*generators) != seen[0]
    assert probe(lambda: random.SystemRandom().random(), runs=3).distinct == 3


def test_rng_is_restored_after_an_interrupt():
    def interrupted():
        torch.rand(1)
        raise KeyboardInterrupt

    before = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        probe(interrupted)
    assert same_bytes(torch.get_rng_state(), before)
    assert not torch.is_warn_always_enabled()


def test_reports_what_pytorch_warned_of_or_raised():
    put, before = (torch.Tensor.put_, torch.zeros(2), torch.tensor([0, 0]), torch.ones(2)), Flags.current()
    try:
        assert probe(*put, runs=2).warnings == ()
        torch.use_deterministic_algorithms(True, warn_only=True)
        (warning,) = probe(*put, runs=2).warnings
        torch.use_deterministic_algorithms(True)
        refused = probe(*put)
    finally:
        before.apply()
    assert "does not have a deterministic implementation" in warning
    assert (refused.distinct, refused.runs) == (0, 1)
    assert str(refused).startswith("raised RuntimeError: put_ does not have a deterministic implementation")


def test_a_call_that_raises_only_sometimes_varies():
    divisor = cycling(1, 1, 0)
    result = probe(lambda: 1 / divisor())
    assert (result.distinct, result.runs) == (2, 3)
    assert "run 3 raised ZeroDivisionError" in str(result)


def test_never_an_empty_all_clear():
    hidden = torch.zeros(1)

    def write_elsewhere(x):
        hidden.add_(x)

    with pytest.raises(SamebitsError, match="nothing to compare"):
        probe(write_elsewhere, torch.ones(1), runs=2)
    with pytest.raises(SamebitsError, match=r"can't compare result\[1\], a generator"):
        probe(lambda x: (x, (row for row in x)), torch.ones(1))
    assert not probe(lambda: torch.zeros(0), runs=2).planted_noise_seen
    with pytest.raises(TypeError, match="distinct == 1"):
        bool(probe(lambda: 1, runs=2))


def test_planted_noise_catches_a_blind_comparison(monkeypatch):
    monkeypatch.setattr(contents, "equal_bytes", torch.allclose)
    with pytest.raises(SamebitsError, match="missed a bit"):
        probe(torch.ones, 4)


def test_cpu_control_reports_its_own_outcome():
    assert probing._on_cpu(torch.sin, (torch.ones(2),), False, 3).distinct == 1
    assert probing._on_cpu(cycling(1, 2), (), False, 3).distinct == 2
    assert "can't compare" in probing._on_cpu(lambda x: x.to("meta"), (torch.ones(2),), False, 3).raised


def test_memory_does_not_grow_with_runs():
    def live_tensors():
        return sum(type(item) is torch.Tensor and item.shape == (1237,) for item in gc.get_objects())

    calls, counts, earlier = itertools.count(), {}, []

    def call(x):
        assert not any(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(x))
        if (number := next(calls)) in (3, 39):
            counts[number] = live_tensors()
        return x + number

    assert probe(call, torch.zeros(1237), runs=40).distinct == 40
    assert 0 < counts[39] <= counts[3]


@pytest.mark.parametrize("runs", [1, -3, 2.5, "50", None, True])
def test_bad_runs(runs):
    with pytest.raises(ValueError, match=f"runs is {runs!r}; give a whole number of at least 2"):
        probe(torch.ones, 1, runs=runs)


def test_a_result_in_place_of_a_function():
    with pytest.raises(TypeError, match="fn is a Tensor; pass the function"):
        probe(torch.ones(1))


def test_busy_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SamebitsError, match="needs a CUDA GPU"):
        probe(torch.ones, 1, busy=True)


def test_the_manuals_example_shows_a_real_race_on_cpu_and_its_cure(capsys):
    manual = (Path(__file__).parents[3] / "docs/reference/probe.md").read_text()
    threads = torch.get_num_threads()
    try:
        exec(manual.split("```python")[1].split("```")[0], {})
    finally:
        torch.set_num_threads(threads)
    headlines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert headlines[0].startswith("varies: ")
    assert headlines[1:] == ["no variation seen in 50 runs"]


@pytest.mark.parametrize("base", [dict, list, str, torch.Tensor])
def test_an_attribute_of_the_result_counts(base):
    kind, calls = type("Tagged", (base,), {}), iter(range(100))

    def tagged():
        result = kind()
        result.scale = next(calls)
        return result

    result = probe(tagged, runs=3)
    assert (result.distinct, result.differing) == (3, ("result.scale",))


def test_a_tensor_that_hangs_on_an_argument_is_copied_and_compared():
    weight, calls = torch.ones(2), iter(range(1, 100))
    weight.main_grad, weight.itself = torch.zeros(2), weight

    def step(weight):
        weight.main_grad += next(calls)
        return weight * 2

    result = probe(step, weight, runs=3)
    assert (result.distinct, result.differing) == (3, ("args[0].main_grad",))
    assert not weight.main_grad.any()
