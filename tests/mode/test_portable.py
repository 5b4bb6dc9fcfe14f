"""Across hardware, an op is ours, or listed as exact, or refused by name."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import samebits
from samebits.errors import SettingError, UnsupportedError
from samebits.formats import report
from samebits.mode import overrides, portable
from samebits.mode.compat import devices
from samebits.runtime import dispatch, operators
from tests.harness import assert_same_bits

X = torch.linspace(-2, 3, 24).view(4, 6)


def hardware(**options):
    return samebits.reproducible(across="hardware", **options)


@contextmanager
def refused(name):
    with hardware(), pytest.raises(UnsupportedError, match=f"^(?={name}).* across='hardware' stopped it.*warn_only"):
        yield


CALLS = {
    # Safe across batches, served there by an override, and refused there too.
    "aten.special_airy_ai": lambda: torch.special.airy_ai(X),
    "aten.linalg_eig": lambda: torch.linalg.eig(X[:, :4]).eigenvalues,
    "aten._compute_linear_combination": lambda: torch._compute_linear_combination(X, X.T),
    "aten.special_bessel_j0": lambda: torch.special.bessel_j0(torch.arange(3)),
    "aten.asin on sparse tensors": lambda: X.to_sparse().asin().to_dense(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_refused_op_names_itself_and_is_unchanged_elsewhere(name, tmp_path):
    expected = CALLS[name]()
    with refused(name):
        CALLS[name]()
    with samebits.reproducible():
        assert_same_bits(CALLS[name](), expected)
    with hardware(warn_only=True, run_dir=tmp_path):
        CALLS[name]()
    assert f"{name} (across hardware)" in report.read(tmp_path)["nondeterministic_ops"]


def test_backward_passes_and_optimizers_are_not_exempt():
    x = X.clone().requires_grad_()
    x.register_hook(torch.special.airy_ai)
    with refused("aten.special_airy_ai.*AccumulateGrad called it"):
        x[0, 0].backward()
    optimizer = torch.optim.SGD([x])
    optimizer.register_step_post_hook(lambda *_: CALLS["aten._compute_linear_combination"]())
    with samebits.reproducible(across="batches"):
        optimizer.step()
    with refused("aten._compute_linear_combination"):
        optimizer.step()
    with hardware():
        assert "tensor(" in repr(torch.complex(X, X))


def test_exact_ops_and_integers_run():
    def work():
        counts = torch.arange(-3, 9).view(3, 4)
        picked = torch.where(X > 0, X.floor(), X.abs().neg()).T[counts % 5].flip(0)
        return picked, (counts * 3 // 2).cumsum(1).clamp(0).unique(), counts.to_sparse().to_dense()

    with hardware():
        found = work()
    for ours, stock in zip(found, work(), strict=True):
        assert_same_bits(ours, stock)


def test_a_declined_call_raises_pytorchs_error_or_is_refused_and_changes_nothing():
    def add(_, x, other):
        return x.add_(other)

    x = X.clone()
    with refused(r"aten.add with these arguments \(in float32\)"):
        portable.pass_on("add_.Tensor", add, None, (x, X), {})
    with hardware():
        with pytest.raises(RuntimeError, match="must match the size"):
            portable.pass_on("add_.Tensor", add, None, (x, X.T), {})
        with pytest.raises(RuntimeError, match="single memory location"):
            portable.pass_on("add_.Tensor", add, None, (x[1:], x[:-1]), {})
        assert portable.pass_on("add_.Tensor", add, None, (torch.tensor([2]), 3), {}).item() == 5
        assert portable.pass_on("add.Tensor", lambda _, a, b: a.where(a > b, b), None, (x[:0], X[0]), {}).shape == (
            0,
            6,
        )
    assert_same_bits(x, X)
    with refused("aten.upsample_bilinear2d with these arguments"):
        portable.pass_on("upsample_bilinear2d", lambda _, x: x, None, (X.byte(),), {})


def test_what_runs_on_a_cpu_runs_on_a_gpu():
    """Else a program that was tried on a laptop would stop on the cluster."""
    with hardware():
        served = overrides._portable
    stopped = {
        x: {
            kernel.schema: group.dtypes * (group.verdict == "safe")
            for kernel, group in portable.guarded(x, served)
            if kernel.layout == "dense"
        }
        for x in ("CPU", "CUDA")
    }
    on_cpu = {kernel.schema for kernel in operators.aten_kernels("CPU") if kernel.layout == "dense"}
    assert stopped["CUDA"] or not torch.backends.cuda.is_built()
    assert [x for x, dtypes in stopped["CUDA"].items() if x in on_cpu and stopped["CPU"].get(x) != dtypes] == []


def test_a_lower_levels_own_op_is_refused():
    x, state = X.view(1, 2, 2, 6), X[:2].view(1, 2, 1, 6)
    operands = state, state, x.clone().requires_grad_(), X[None, :2, :2], None, X[0, :2], *[None] * 4
    for mode in (torch.enable_grad, torch.inference_mode):
        with refused("samebits.*recurrence"), mode():
            torch.ops.samebits.recurrence(*operands, 1.0, False, False, 0.0, 1.0)


def test_another_librarys_op_is_refused_on_integers_too():
    @torch.library.custom_op("portable::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    twice.register_fake(torch.empty_like)
    with refused("portable.twice"):
        twice(torch.arange(3))
    with samebits.reproducible(across="batches"):
        assert twice(torch.tensor([3])).item() == 6
    with hardware():
        assert twice(X.to("meta")).is_meta
    with refused("aten.special_bessel_j0"):
        torch.ops.prims.bessel_j0(X)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_backends_sum_is_refused_on_over_two_ranks(ranks):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with hardware():
            dist.all_reduce(torch.arange(3))
        with refused("c10d.allreduce over more than two ranks") if ranks > 2 else hardware():
            dist.all_reduce(X.clone())
    finally:
        dist.destroy_process_group()


def test_rocm_is_refused():
    with mock.patch.object(dispatch, "override") as override, mock.patch.object(dispatch, "has_own_kernel"):
        devices.refuse_rocm()
    kernel = {call.args[:2]: call.args[2] for call in override.call_args_list}["empty_strided", "CUDA"](lambda: "ran")
    with refused("A ROCm GPU"):
        kernel()
    with samebits.reproducible(across="batches"):
        assert kernel() == "ran"


def test_choosing_tf32_raises_and_changes_nothing():
    with pytest.raises(SettingError, match="never uses"):
        hardware(precision="tf32")
    with hardware(precision="ieee"):
        for block in (samebits.reproducible(precision="tf32"), samebits.precision(conv="tf32")):
            with pytest.raises(SettingError, match="never uses"), block:
                pass
        with samebits.reproducible(across="runs", precision="tf32"):
            pass
    assert not samebits.is_enabled()


def test_subnormals_are_kept():
    tiny = torch.tensor(1e-40)
    with hardware(), pytest.warns(samebits.SamebitsWarning, match="set_flush_denormal"):
        assert not torch.set_flush_denormal(True) and tiny > 0
    try:
        if torch.set_flush_denormal(True):
            with pytest.raises(SettingError, match="flushes subnormal"), hardware():
                pass
    finally:
        torch.set_flush_denormal(False)


def test_compiled_code_has_eagers_bits_or_is_refused():
    def loss(x, weight):
        return (x @ weight).clamp(0).tanh().div(3).sum()

    def results(function):
        weight = X.T.clone().requires_grad_()
        return [result := function(X, weight), *torch.autograd.grad(result, weight)]

    with hardware():
        for compiled, eager in zip(results(torch.compile(loss)), results(loss), strict=True):
            assert_same_bits(compiled, eager)
    with refused("aten.special_airy_ai"):
        torch.compile(lambda x: torch.special.airy_ai(x + 1))(X)
