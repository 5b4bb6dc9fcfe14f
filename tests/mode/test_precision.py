import copy
import importlib.util
import io
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.mode.precision import stack as precision_stack
from samebits.runtime import tf32
from tests.harness import in_a_fresh_process

pytestmark = pytest.mark.usefixtures("restored_precision")
cuda, cudnn = torch.backends.cuda, torch.backends.cudnn


def now():
    """By the new getters, having checked that the old ones work and agree."""
    found = {"matmul": cuda.matmul.fp32_precision, "conv": cudnn.conv.fp32_precision, "rnn": cudnn.rnn.fp32_precision}
    found = {kind: "tf32" if value == "tf32" else "ieee" for kind, value in found.items()}
    assert cuda.matmul.allow_tf32 == (torch.get_float32_matmul_precision() != "highest") == (found["matmul"] == "tf32")
    assert cudnn.allow_tf32 == (found["conv"] == "tf32")
    return found


CHOICES = st.dictionaries(st.sampled_from(tf32.KINDS), st.sampled_from(["ieee", "tf32"]), min_size=1)


@given(st.lists(CHOICES, min_size=1, max_size=4))
def test_blocks_nest_and_restore_with_both_sets_of_getters_working(choices):
    def enter(rest):
        before, state = now(), tf32.State.current()
        with samebits.precision(**rest[0]):
            assert now() == before | rest[0]
            with cudnn.flags(enabled=False) if not torch.backends.flags_frozen() else ExitStack():
                pass
            assert now() == before | rest[0]
            if rest[1:]:
                enter(rest[1:])
        assert (now(), tf32.State.current()) == (before, state)

    enter(choices)


@pytest.mark.parametrize(
    "mix",
    [
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'ieee'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'; torch.set_float32_matmul_precision('medium')",
    ],
)
@pytest.mark.parametrize("choice", ["ieee", "tf32"])
def test_it_works_after_the_user_has_mixed_the_switches(mix, choice):
    with torch.backends.__allow_nonbracketed_mutation():
        exec(mix)
    before = tf32.settings()
    with pytest.raises(KeyError), samebits.precision(choice):
        assert set(now().values()) == {choice}
        raise KeyError
    assert tf32.settings() == before


@in_a_fresh_process
def test_switches_still_follow_their_parent_after_a_block():
    def follow(first):
        seen = []
        for value in ("ieee", "tf32", "none", first):
            torch._C._set_fp32_precision_setter("generic", "all", value)
            seen.append(tf32.settings())
        return seen

    for first in ("none", "ieee", "tf32"):
        for choice in ({"matmul": "tf32", "conv": "tf32", "rnn": "tf32"}, {"conv": "ieee"}):
            expected = follow(first)
            assert expected[0]["cuda.conv"] == ("ieee" if torch.__version__ >= "2.13" else "tf32")
            with samebits.precision(**choice):
                pass
            assert follow(first) == expected, (first, choice)


def test_half_accumulation_and_tritons_default():
    def half():
        matmul = cuda.matmul
        flags = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
        return *flags, matmul.allow_fp16_accumulation, os.environ.get("TRITON_F32_DEFAULT")

    cuda.matmul.allow_fp16_accumulation = True
    with samebits.precision("ieee"):
        assert half() == (False, False, False, "ieee")
        with samebits.precision(matmul="tf32"):
            assert half() == (True, True, True, "tf32")
    assert half() == (True, True, True, None)


def test_overlapping_threads_end_as_they_began():
    before, first, second = tf32.State.current(), samebits.precision("tf32"), samebits.precision("ieee")
    first.__enter__()
    thread = threading.Thread(target=second.__enter__)
    thread.start()
    thread.join()
    first.__exit__()
    assert now()["matmul"] == "ieee"
    second.__exit__()
    assert tf32.State.current() == before


SEEN = []


class Spy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        SEEN.append((name, now()["matmul"]))
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        if ctx.name == "raises":
            raise KeyError
        (x,) = ctx.saved_tensors
        return Spy.apply(gradient * x, ctx.name + "'"), None


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return Spy.apply(x, self.name)


def seen_in(model, order=1):
    SEEN.clear()
    x = torch.ones(2, requires_grad=True)
    with samebits.precision("tf32"):
        y = model(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=order > 1)
        assert now()["matmul"] == "tf32"
    assert not precision_stack.depth()
    return {name for name, value in SEEN if value == "ieee"}, {name for name, value in SEEN if value == "tf32"}


def test_a_pin_covers_forward_and_both_derivatives_of_one_module():
    model = nn.Sequential(*map(Layer, "abc"))
    pin = samebits.precision("ieee").pin(model[1])
    assert seen_in(model) == ({"b", "b'"}, {"a", "a'", "c", "c'"})
    full, fast = seen_in(model, order=2)
    assert full == {"b", "b'", "b''"} and not full & fast
    buffer = io.BytesIO()
    torch.save(model[1]._forward_hooks, buffer)
    assert seen_in(copy.deepcopy(model))[0] == {"b", "b'"}
    pin.remove()
    assert seen_in(model)[0] == set()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pin_holds_under_checkpointing(reentrant):
    model = nn.Sequential(*map(Layer, "abc"))
    samebits.precision("ieee").pin(model[1])
    SEEN.clear()
    with samebits.precision("tf32"):
        checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert {value for name, value in SEEN if "b" in name} == {"ieee"} and not precision_stack.depth()
    assert {value for name, value in SEEN if name.endswith("'") and "b" not in name} == {"tf32"}


def test_a_pin_holds_under_torch_compile():
    def spying(graph, _):
        return lambda *args: SEEN.append(now()["matmul"]) or graph(*args)

    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    samebits.precision("ieee").pin(model[1])
    SEEN.clear()
    with samebits.precision("tf32"):
        torch.compile(lambda x: model[2](model[1](model[0](x))), backend=spying)(torch.ones(2))
    assert SEEN[0] == SEEN[-1] == "tf32" and set(SEEN[1:-1]) <= {"ieee"} and not precision_stack.depth()


def test_the_inner_pin_wins_and_a_decorator_covers_backward():
    model = nn.Sequential(*map(Layer, "abc"))
    samebits.precision("tf32").pin(model[1])
    decorated = samebits.precision("ieee")(lambda x: {"y": [model(x)]})
    assert seen_in(lambda x: decorated(x)["y"][0]) == ({"a", "a'", "c", "c'"}, {"b", "b'"})


def test_an_error_in_either_pass_leaves_nothing_switched():
    before, layer = tf32.State.current(), Layer("raises")
    samebits.precision("tf32").pin(layer)
    with pytest.raises(TypeError):
        layer()
    y = layer(torch.ones(1, requires_grad=True))
    with pytest.raises(KeyError):
        y.backward()
    assert tf32.State.current() == before


def test_the_backward_pass_is_found_in_objects_arguments_and_vmap():
    ieee, layer = samebits.precision("ieee"), Layer("a")
    assert seen_in(lambda x: ieee(lambda: torch.distributions.Normal(layer(x), 1))().loc) == ({"a", "a'"}, set())

    @ieee
    def write(x, out):
        out.copy_(layer(x))

    assert seen_in(lambda x: write(x, out := torch.zeros(2)) or out) == ({"a", "a'"}, set())
    y = torch.vmap(ieee(torch.sin))(torch.ones(2, requires_grad=True))
    assert y.grad_fn.metadata


def test_a_pin_that_ctrl_c_interrupted_ends_with_the_next_call_or_block():
    def interrupt(*_):
        raise KeyboardInterrupt

    before, broken, sound = tf32.State.current(), Layer("a"), Layer("b")
    for layer in (broken, sound):
        samebits.precision("ieee").pin(layer)
    broken.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        broken()
    sound(torch.ones(1))
    assert tf32.State.current() == before
    with pytest.raises(KeyboardInterrupt), samebits.precision("tf32"):
        broken()
    assert tf32.State.current() == before


def test_the_mode_changes_precision_only_when_asked(tmp_path):
    before = now()
    with samebits.reproducible():
        assert now() == before
    with samebits.reproducible(precision="ieee", run_dir=tmp_path):
        samebits.set_seed(1)
        assert set(now().values()) == {"ieee"}
    assert now() == before
    assert json.loads((tmp_path / "reproducibility_report.json").read_text())["tf32"]["cuda.conv"] == "ieee"


@pytest.mark.thorough
def test_the_launcher_passes_it_on_and_like_repeats_it(tmp_path):
    code = "import os, torch; b = torch.backends; m = b.cuda.matmul\n"
    code += "print(b.cudnn.allow_tf32, m.allow_bf16_reduced_precision_reduction, os.environ['TRITON_F32_DEFAULT'])"
    (tmp_path / "show.py").write_text(code)
    for options in (["--precision", "ieee", "--run-dir", "out"], ["--like", "out"]):
        command = [sys.executable, "-m", "samebits", "run", *options, "show.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout == "False False ieee\n" and "tf32" not in done.stderr.lower(), done.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: samebits.precision("high"), "precision is 'high'; give \"ieee\""),
        (lambda: samebits.precision(conv=True), "conv is True"),
        (lambda: samebits.precision(), "no choice"),
        (lambda: samebits.precision(print), "needs its choice"),
        (lambda: samebits.precision("ieee")(nn.ReLU()), r"\.pin\(module\)"),
        (lambda: samebits.precision("ieee").pin(nn.ModuleList()), "Pin its members"),
        (lambda: samebits.reproducible(precision="fp32"), "precision is 'fp32'"),
    ],
)
def test_bad_calls_name_the_value_and_the_remedy(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_choice_that_is_never_used_warns():
    with pytest.warns(samebits.SamebitsWarning, match="never entered"):
        samebits.precision("ieee")


def error_of(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", tf32.KINDS)
def test_on_a_gpu_only_the_pinned_module_is_exact_in_both_passes(kind):
    def errors(module):
        def results(module, x):
            y = module(x.requires_grad_())
            y = y[0] if kind == "rnn" else y
            return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, next(module.parameters())])]

        x = torch.randn(32, 256, 256, device="cuda")
        return list(map(error_of, results(module, x), results(copy.deepcopy(module).double(), x.detach().double())))

    build = {
        "matmul": lambda: nn.Linear(256, 256),
        "conv": lambda: nn.Conv1d(256, 256, 3),
        "rnn": lambda: nn.LSTM(256, 256),
    }
    pinned, free = (build[kind]().cuda() for _ in range(2))
    samebits.precision(**{kind: "ieee"}).pin(pinned)
    with samebits.precision("tf32"):
        assert max(errors(pinned)) < 1e-5 < 5e-5 < min(errors(free))


if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def square(x, out):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


@pytest.mark.gpu
def test_a_triton_kernel_follows_each_choice():
    x, out = torch.randn(2, 64, 64, device="cuda")

    def exact():
        square[(1,)](x, out)
        return error_of(out, x.double() @ x.double()) < 1e-5

    assert not exact()
    for choice in ("ieee", "tf32", "ieee"):
        with samebits.precision(choice):
            assert exact() == (choice == "ieee")
    assert not exact()
