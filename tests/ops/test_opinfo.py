"""PyTorch's own sample inputs: values, gradients and errors, through the override table and by name."""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits import ops
from tests.harness import DEVICES, assert_same_bits, counting, overridden

WRITES = ["index_add", "index_copy", "index_put", "put", "scatter", "scatter_add"]
REDUCES = [f"{op}.{how}" for op in ("index_reduce", "scatter_reduce") for how in ("prod", "mean", "amax", "amin")]
SCATTERS = [*WRITES, *REDUCES, "scatter_reduce.sum"]
GATHERS = ["gather", "index_select", "nn.functional.embedding"]
ONLY_THROUGH_THE_TABLE = ["take", "take_along_dim", "__getitem__", "nn.functional.embedding_bag"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex128, torch.int64, torch.bool]
# Each new shape of tile is compiled on a GPU, so it gets one dtype here and the others in `cases`.
DEVICE_AND_DTYPE = [*(("cpu", dtype) for dtype in DTYPES), pytest.param("cuda", torch.float32, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """The samples are tiny, and waiting for a second thread takes longer than they do."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@cache
def info(name):
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo database imports expecttest")
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core

    # The import forbids setting backend flags from then on.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    # For each sample it searches the stack for a unittest case, which takes longer than the test.
    common_utils.extract_test_fn = core.extract_test_fn = lambda: None
    return next(op for op in op_db if op.full_name == name)


def samples(name, device, dtype, grad):
    op = info(name)
    if not op.supports_dtype(dtype, device):
        return []
    torch.manual_seed(0)
    found = op.sample_inputs(device, dtype, requires_grad=grad)
    return [((s.input, *s.args), s.kwargs) for s in found if not s.kwargs.get("sparse")]


def by_name(name):
    if name == "nn.functional.embedding":
        return lambda weight, indices, **options: ops.embedding(indices, weight, **options)
    return getattr(ops, name.split(".")[0])


def evaluate(fn, args, kwargs, wide=False):
    """The result and all gradients; with `wide`, in float64 on the CPU."""

    def fresh(x):
        y = x.detach().clone()
        if wide:
            y = y.to("cpu", torch.promote_types(y.dtype, torch.float64) if y.is_floating_point() else y.dtype)
        return y.requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs))
    leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    result, *others = tree_leaves(fn(*args, **kwargs))
    if not result.requires_grad:
        return [result, *others]
    upstream = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(result)
    return [result, *others, *torch.autograd.grad(result, leaves, upstream, allow_unused=True, materialize_grads=True)]


def assert_close(actual, exact):
    for a, b in zip(actual, exact, strict=True):
        inexact = a.is_floating_point() or a.is_complex()
        # A few roundings: PyTorch's backward formulas chain several ops.
        eps = 4 * torch.finfo(a.dtype).eps if inexact else 0
        scale = float(b.detach().abs().nan_to_num(0, 0).max()) if inexact and b.numel() else 0
        torch.testing.assert_close(a.cpu(), b.to(a.dtype), rtol=eps, atol=eps * scale, equal_nan=True)


def has_no_gradient(name, kwargs):
    return name == "scatter" and "reduce" in kwargs


@pytest.mark.parametrize(("device", "dtype"), DEVICE_AND_DTYPE, ids=str)
@pytest.mark.parametrize("name", SCATTERS + GATHERS + ONLY_THROUGH_THE_TABLE)
def test_values_and_gradients(name, device, dtype):
    # In half types PyTorch's own formulas for products and shares, which are not ours to test, lose too much.
    grad = (dtype.is_floating_point or dtype.is_complex) and (dtype.itemsize > 2 or name not in REDUCES)
    found = samples(name, device, dtype, grad)
    if not found or (not grad and name not in SCATTERS):
        pytest.skip("PyTorch has no scatter here for this dtype")
    served = 0
    for args, kwargs in found:
        if has_no_gradient(name, kwargs):
            args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        exact = evaluate(info(name).op, args, kwargs, wide=True)
        with overridden() as ran:
            ours = evaluate(info(name).op, args, kwargs)
        served += bool(ran)
        assert_close(ours, exact)
        if name not in ONLY_THROUGH_THE_TABLE:
            with counting():
                named = evaluate(by_name(name), args, kwargs)
            assert_close(named, exact)
            if ran:
                assert_same_bits(named[0], ours[0])
    assert served >= len(found) / 3


FUNCTIONAL = {
    **{f"interpolate.{mode}": "interpolate_backward" for mode in ("linear", "bilinear", "bicubic", "trilinear")},
    **{f"pad.{mode}": "pad_backward" for mode in ("reflect", "replicate", "replicate_negative")},
    **{f"adaptive_{how}_pool{rank}d": f"adaptive_{how}_pool_backward" for how in ("avg", "max") for rank in (1, 2, 3)},
    **{f"fractional_max_pool{rank}d": "fractional_max_pool_backward" for rank in (2, 3)},
    **{f"max_unpool{rank}d": "max_unpool" for rank in (1, 2, 3)},
    "avg_pool3d": "avg_pool3d_backward",
    "max_pool3d": "max_pool3d_backward",
    "nll_loss": "nll_loss2d",
    "ctc_loss": "ctc_loss_backward",
}
COVERAGE = {
    **{f"nn.functional.{name}": op for name, op in FUNCTIONAL.items()},
    "_upsample_bilinear2d_aa": "interpolate_backward",
    **{name: name for name in ("cumprod", "logcumsumexp", "bincount", "histc", "median")},
    "nanmedian": "median",
}
# PyTorch's own takes logs of logs, and drifts by more than we allow.
ORACLES = {"logcumsumexp": lambda x, dim: torch.stack([x[: n + 1].logsumexp(dim) for n in range(len(x))])}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", COVERAGE)
def test_ops_that_the_flag_refuses_or_misses(name, device):
    dtype = torch.int64 if name == "bincount" else torch.float64
    found = samples(name, device, dtype, grad=dtype.is_floating_point and name != "histc")
    served = 0
    # Some have thousands of samples.
    for args, kwargs in found[:: len(found) // 60 * 2 + 1]:
        if name in ("cumprod", "logcumsumexp"):
            args = (args[0].detach().flatten().requires_grad_(), 0)  # only a lone row is ours
        # Fractional pooling draws its windows from the device's generator.
        exact = evaluate(ORACLES.get(name, info(name).op), args, kwargs, wide="fractional" not in name)
        with overridden() as ran:
            ours = evaluate(info(name).op, args, kwargs)
        served += bool(ran[COVERAGE[name]])
        torch.testing.assert_close(ours, exact, rtol=1e-11, atol=1e-11, equal_nan=True, check_device=False)
    assert served


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SCATTERS)
def test_in_place_and_out_forms_give_the_same_bits(name, device):
    op, method = info(name), name.split(".")[0] + "_"
    for (x, *args), kwargs in samples(name, device, torch.float32, grad=False):
        with overridden():
            expected = op.op(x, *args, **kwargs)
            results = [getattr(target := x.clone(), method)(*args, **kwargs)]
            assert results[0] is target
            if op.supports_out:
                results += [fn(x, *args, **kwargs, out=x.new_empty(0)) for fn in (op.op, by_name(name))]
            results.append(getattr(ops, method)(x.clone(), *args, **kwargs))
        for result in results:
            assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", SCATTERS + GATHERS)
def test_second_derivatives_by_name(name, dtype):
    checked = 0
    for (x, *args), kwargs in samples(name, "cpu", dtype, grad=True):
        # These options make the gradient differ from the derivative on purpose.
        if {"padding_idx", "max_norm", "scale_grad_by_freq"} & set(kwargs) or not x.numel() or checked == 8:
            continue
        at = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.requires_grad]

        def call(x, *others, args=args, at=at, kwargs=kwargs):
            return by_name(name)(x, *[others[at.index(i)] if i in at else arg for i, arg in enumerate(args)], **kwargs)

        assert torch.autograd.gradgradcheck(call, (x, *(args[i] for i in at)), fast_mode=True)
        checked += 1
    if not checked:
        pytest.skip("PyTorch has no samples of this dtype")


@pytest.mark.parametrize("name", ["index_add", "put", "scatter", "scatter_add", "gather", "index_select"])
def test_errors_are_pytorchs(name):
    op = info(name)
    if op.error_inputs_func is None:
        pytest.skip("PyTorch has no bad samples for this op")
    for bad in op.error_inputs("cpu"):
        sample = bad.sample_input
        # Ours is an IndexError with the allowed range, where PyTorch's is sometimes a RuntimeError.
        bounds = "out of bounds" in bad.error_regex
        expected = {"expected_exception": (IndexError, RuntimeError) if bounds else bad.error_type}
        with overridden(), pytest.raises(**expected, match="out of bounds" if bounds else bad.error_regex):
            op.op(sample.input, *sample.args, **sample.kwargs)
