"""The mode stays in force whatever the code under it asks of PyTorch, and whatever was compiled before it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config

import samebits
from samebits.formats import report
from samebits.runtime import flags, inductor, level
from samebits.runtime.flags import Flags

cudnn = torch.backends.cudnn
pytestmark = pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")


def assign(owner, name, value):
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(owner, name, value)


def lightning(**options):
    pytest.importorskip("lightning").Trainer(**options, logger=False, accelerator="cpu", enable_progress_bar=False)


def from_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.use_deterministic_algorithms, False).result()


REQUESTS = {
    "off": lambda: torch.use_deterministic_algorithms(False),
    "from a thread": from_a_thread,
    "warn_only": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    "debug mode default": lambda: torch.set_deterministic_debug_mode("default"),
    "debug mode warn": lambda: torch.set_deterministic_debug_mode("warn"),
    "benchmark": lambda: assign(cudnn, "benchmark", True),
    "cudnn.deterministic": lambda: assign(cudnn, "deterministic", False),
    "set_flags": lambda: cudnn.set_flags(_benchmark=True, _deterministic=False, _fp32_precision=None),
    "inductor": lambda: assign(torch._inductor.config, "deterministic", False),
    "lightning": lambda: lightning(deterministic=False, benchmark=True),
    "lightning warn": lambda: lightning(deterministic="warn"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_acts_only_outside_the_mode(name):
    before = Flags.current()
    with samebits.reproducible():
        held = Flags.current()
        REQUESTS[name]()
        assert Flags.current() == held
        with samebits.reproducible(deterministic=False):
            held.apply()
            REQUESTS[name]()
            assert Flags.current() != held
        assert Flags.current() == held
    assert Flags.current() == before


@pytest.mark.skipif(not flags.HAS_GEMM_TUNING, reason="needs a GPU build")
def test_tunableop_times_nothing_under_the_mode():
    with samebits.reproducible():
        torch.cuda.tunable.tuning_enable(True)
        assert not torch.cuda.tunable.tuning_is_enabled()
    assert torch.cuda.tunable.tuning_is_enabled()


def test_ops_keep_repeating_and_the_report_says_what_was_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.mode.findings._said", set())
    table, index, grad = torch.randn(8, 64, requires_grad=True), torch.randint(8, (20_000,)), torch.randn(20_000, 64)

    def gradients():
        return (samebits.digest(torch.autograd.grad(table[index], table, grad)) for _ in range(200))

    with pytest.warns(samebits.SamebitsWarning) as shown, samebits.reproducible(threads=4, run_dir=tmp_path):
        first = next(gradients())
        for _ in range(2):
            torch.use_deterministic_algorithms(False)
        assert {digest for digest, _ in zip(gradients(), range(10), strict=False)} == {first}
        with samebits.reproducible(deterministic=False):
            assert any(digest != first for digest in gradients())
    (warning,) = shown
    assert "ignored torch.use_deterministic_algorithms(False)" in str(warning.message) and warning.filename == __file__
    assert str(warning.message) in report.read(tmp_path)["warnings"]


@pytest.mark.filterwarnings("error")
def test_asking_for_no_less_than_the_mode_gives_is_silent(monkeypatch):
    monkeypatch.setattr("samebits.mode.findings._said", set())
    with samebits.reproducible(warn_only=True):
        torch.use_deterministic_algorithms(True)
        assign(cudnn, "benchmark", False)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        with pytest.raises((TypeError, RuntimeError), match="bool"):
            torch.use_deterministic_algorithms(0)


def test_the_flag_holds_inside_compiled_code():
    @torch.compile(backend="eager")
    def toggling(x):
        torch.use_deterministic_algorithms(False)
        return x + 1

    with samebits.reproducible(), torch._inductor.config.patch(deterministic=False):
        assert toggling(torch.ones(1)) == toggling(torch.ones(1)) == 2
        assert torch.are_deterministic_algorithms_enabled() and torch._inductor.config.deterministic


COMPILED_EARLIER = """
import torch
made = []
def backend(graph, inputs):
    made.append(len(made))
    return lambda x, version=made[-1]: (x + version,)
f = torch.compile(lambda x: x + 1, backend=backend)
version = lambda: int(f(torch.zeros(())))
torch.use_deterministic_algorithms(True)
found = [version(), version()]
import samebits
for _ in range(2):
    with samebits.reproducible():
        found.append(version())
    found.append(version())
print(found)
"""


def test_compiled_code_never_crosses_the_modes_border():
    done = subprocess.run([sys.executable, "-c", COMPILED_EARLIER], capture_output=True, text=True)
    assert done.stdout == "[0, 0, 1, 2, 1, 2]\n", done.stderr


def test_a_backward_graph_is_compiled_under_the_mode_that_its_forward_had():
    def compile_fx(graph, inputs, inner_compile=lambda: (level.current, Flags.current())):
        return inner_compile

    with samebits.reproducible():
        held, later = Flags.current(), inductor.compile_as_now(compile_fx, None, [])
    assert later() == (True, held) != compile_fx(None, [])()


GPU_SCANS = """
import torch
x = torch.randn(1_000_003, device="cuda", requires_grad=True)
f, g = torch.compile(lambda v: v.cumsum(0)), torch.compile(lambda v: v.cumsum(0) * 2)
distinct = lambda call: len({call().detach().cpu().numpy().tobytes() for _ in range(20)})
torch.use_deterministic_algorithms(True)
control = distinct(lambda: f(x))
import samebits
with samebits.reproducible():
    forward, out = distinct(lambda: f(x)), g(x)
torch.autograd.grad(out, x, x)
with samebits.reproducible():
    print(control, forward, distinct(lambda: torch.autograd.grad(g(x), x, x)[0]))
"""


@pytest.mark.gpu
def test_scans_compiled_outside_the_mode_are_not_reused_under_it():
    done = subprocess.run([sys.executable, "-c", GPU_SCANS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    control, forward, backward = map(int, done.stdout.split())
    assert forward == backward == 1 and (control > 1) == inductor.splits_scans()
