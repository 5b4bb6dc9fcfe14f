"""Across hardware, autocast casts alike on every device, whichever one its block names."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.errors import UnsupportedError
from samebits.mode.autocast import blocks, rules
from samebits.runtime import casting, dispatch
from tests.harness import assert_same_bits

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def hardware(**options):
    return samebits.reproducible(across="hardware", **options)


def with_gpu(used=True):
    return mock.patch.object(blocks, "uses_gpu", lambda: used)


@pytest.fixture(autouse=True)
def no_gpu_in_use():
    with with_gpu(False):
        yield


CALLS = {
    "mm": (lambda x: x @ x, F32, BF16),
    "mv": (lambda x: torch.mv(x, x.diagonal()), F32, BF16),
    "einsum": (lambda x: torch.einsum("ij,ij->i", x, x), F32, BF16),
    "float64": (lambda x: x @ x, F64, F64),
    "sum": (torch.sum, BF16, F32),
    "sum with a dtype": (partial(torch.sum, dtype=BF16), BF16, BF16),
    "softmax": (partial(torch.softmax, dim=0), BF16, F32),
    "softmax with a dtype": (partial(torch.softmax, dim=0, dtype=F16), BF16, F16),
    "layer_norm": (lambda x: F.layer_norm(x, (4,)), BF16, F32),
    "pow": (lambda x: x**2, BF16, F32),
    "addcmul": (lambda x: torch.addcmul(x, x, x.float()), BF16, F32),
    "reflection_pad": (lambda x: F.pad(x, (1, 1), "reflect"), BF16, BF16),
    "cat": (lambda x: torch.cat([x, x]), BF16, BF16),
    "mean": (torch.mean, BF16, BF16),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_devices_take_the_types_of_pytorchs_cuda(name):
    fn, given, expected = CALLS[name]
    with hardware(), torch.autocast("cpu", BF16):
        assert fn(torch.ones(4, 4, dtype=given)).dtype == expected
    with hardware(), FakeTensorMode(), torch.autocast("cuda", BF16):
        assert fn(torch.empty(4, 4, dtype=given, device="cuda")).dtype == expected


def test_below_the_level_the_cpu_keeps_its_own_rules():
    with hardware():
        pass
    x = torch.ones(4, 4, dtype=BF16)
    with samebits.reproducible(), torch.autocast("cpu"):
        assert (x.sum().dtype, F.pad(x, (1, 1), "reflect").dtype, (x.float() @ x).dtype) == (BF16, F32, BF16)
        assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(("across", "expected"), [("runs", BF16), ("hardware", F32)])
def test_a_compilers_tracing_gets_past_the_ops_that_are_not_cast(across, expected):
    with hardware():
        pass
    with (
        samebits.reproducible(across=across),
        FakeTensorMode(),
        enable_python_dispatcher(),
        torch.autocast("cpu", BF16),
    ):
        x = torch.empty(4, 4, dtype=BF16)
        assert F.layer_norm(torch.cat([x, x]), (4,)).dtype == expected


def test_every_op_of_this_releases_lists_was_considered():
    with hardware(), dispatch.overrides_removed():
        left = casting.listed("cuda") - rules.RULES.keys()
    named = {op for op in left if "name" in op.lower()}
    assert left - named == {"_cudnn_rnn", "cudnn_convolution", "cudnn_convolution_transpose"}


@pytest.mark.parametrize("block", [*(partial(torch.autocast, x) for x in ("cuda", "cuda:0")), torch.cuda.amp.autocast])
def test_the_cpu_stands_in_for_a_gpu(block):
    x = torch.ones(4, 4)
    with hardware():
        with block():
            assert (x @ x).dtype == F16 and torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", enabled=False):
                assert (x @ x).dtype == F32 and not torch.is_autocast_enabled("cuda")
            with torch.autocast("cpu"):
                assert (x @ x).dtype == F16
        with torch.autocast("cpu", BF16), block(enabled=False):
            assert (x @ x).dtype == F32
        assert not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))
        assert (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")) == (BF16, F16)


def test_a_dtype_that_depends_on_the_device_is_refused():
    with hardware():
        with pytest.raises(UnsupportedError, match=r"Pass dtype=torch\.bfloat16"), torch.autocast("cpu"):
            pass
        with torch.autocast("cpu", enabled=False):
            assert not torch.is_autocast_enabled("cpu")


def test_beside_a_gpu_a_block_for_the_other_device_is_refused_where_it_matters():
    with hardware(), with_gpu(), FakeTensorMode():
        on_cpu, on_gpu = torch.empty(4, 4), torch.empty(4, 4, device="cuda")
        with torch.autocast("cuda"):
            assert on_cpu.sum().dtype == F32
            with pytest.raises(UnsupportedError, match=r"aten\.matmul on cpu tensors.*'cpu', enabled=False"):
                on_cpu @ on_cpu
            with torch.autocast("cpu", enabled=False):
                assert (on_cpu @ on_cpu).dtype == F32
                with pytest.raises(UnsupportedError, match="on cuda tensors"):
                    on_gpu @ on_gpu
        with torch.autocast("cpu", BF16), pytest.raises(UnsupportedError, match="on cuda tensors"):
            on_gpu @ on_gpu


def test_custom_fwd_casts_on_the_cpu_too():
    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=F32)
        def forward(ctx, x):
            assert not torch.is_autocast_enabled("cpu")
            return x.clone()

    with hardware(), torch.autocast("cpu", BF16):
        assert Doubled.apply(torch.ones(2, dtype=BF16)).dtype == F32


def test_a_weight_is_cast_once_for_all_ops_until_it_changes_or_the_block_ends():
    weight, x = torch.nn.Parameter(torch.ones(4, 4)), torch.ones(4, 4)

    def cast_of(y):
        return y.grad_fn.next_functions[0][0]

    with hardware():
        with torch.autocast("cpu", BF16):
            with torch.no_grad():
                torch.mm(weight, x)
            first = cast_of(torch.mm(weight, x))
            assert first is not None and cast_of(torch.mv(weight, x[0])) is first
            with torch.no_grad():
                weight.fill_(2)
            assert (y := torch.mm(weight, x))[0, 0] == 8
        with torch.autocast("cpu", BF16):
            assert cast_of(torch.mm(weight, x)) is not cast_of(y)
        with torch.autocast("cpu", BF16, cache_enabled=False):
            assert cast_of(torch.mm(weight, x)) is not cast_of(torch.mm(weight, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_same_types(reentrant):
    def gradient(run, device):
        x = (torch.arange(16).view(4, 4) - 5).float().requires_grad_()
        with torch.autocast(device, BF16):
            y = run(lambda x: (x @ x.T.softmax(0)).exp(), x / 7)
        return torch.autograd.backward(y.sum()) or x.grad

    with hardware():
        assert_same_bits(
            gradient(partial(checkpoint, use_reentrant=reentrant), "cuda"), gradient(lambda f, x: f(x), "cpu")
        )


def test_a_scaler_for_cuda_stays_on():
    with hardware():
        scalers = torch.amp.GradScaler(), torch.amp.GradScaler(device="cuda"), torch.cuda.amp.GradScaler(4.0)
        assert [each.get_scale() for each in scalers] == [2**16, 2**16, 4]
        assert not torch.amp.GradScaler("cuda", enabled=False).is_enabled()


def test_lightning_and_accelerate_train_in_float16_on_a_cpu():
    lightning, accelerate = pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    with hardware(), contextlib.ExitStack() as undo:
        fabric = lightning.Fabric(accelerator="cpu", precision="16-mixed")
        with fabric.autocast():
            assert torch.get_autocast_dtype("cpu") == F16 and fabric.strategy.precision.scaler.is_enabled()
        accelerate.state.AcceleratorState._reset_state(True)
        undo.callback(accelerate.state.AcceleratorState._reset_state, True)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", cpu=True)
        with accelerator.autocast():
            assert torch.get_autocast_dtype("cpu") == F16 and accelerator.scaler.is_enabled()
