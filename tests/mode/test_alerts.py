import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.errors import UnsupportedError
from samebits.formats import report
from samebits.mode import overrides
from samebits.ops._core import registry
from samebits.ops._core.native import native
from samebits.ops.attention import guards as attention
from samebits.runtime import dispatch, flags

REMEDY = "pass warn_only=True to samebits.reproducible"


def unpool(dims=2):
    """An op with no deterministic path: PyTorch's kernel, without ours before it."""
    x = torch.ones((1, 1) + (2,) * dims)
    return native(getattr(F, f"max_unpool{dims}d"), x, torch.zeros_like(x, dtype=torch.long), 2)


def test_the_strict_error_names_the_op_and_our_remedy_once():
    unpool()
    with pytest.raises(RuntimeError, match="max_unpooling2d") as caught:  # noqa: SIM117
        with samebits.reproducible(), samebits.reproducible():
            unpool()
    assert str(caught.value).count(REMEDY) == 1


def test_an_override_that_passes_a_call_on_adds_the_remedy_at_once():
    override = next(each for each in registry.overrides() if each.schema == "max_unpool2d")
    kernel = overrides._kernel(override, override.schema, lambda: None, "CPU", lambda keys: unpool())
    with samebits.reproducible(), pytest.raises(RuntimeError, match=REMEDY):
        kernel(None)


def test_the_remedy_reaches_the_cause_of_another_error():
    with pytest.raises(ValueError, match="other") as caught, samebits.reproducible():
        try:
            unpool()
        except RuntimeError as error:
            raise ValueError("other") from error
    assert REMEDY in str(caught.value.__cause__)


def test_warn_only_warns_once_per_op_at_the_users_line(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with samebits.reproducible(warn_only=True, run_dir=tmp_path):
            for _ in range(3):
                unpool(2), unpool(3)
            warnings.warn("unrelated", stacklevel=1)
            assert len(report.read(tmp_path)["nondeterministic_ops"]) == 2
            pickle.dumps(warnings.filters)
    ours = [w for w in caught if "deterministic implementation" in str(w.message)]
    assert [(w.category, w.filename) for w in ours] == [(samebits.SamebitsWarning, __file__)] * 2
    assert str(caught[-1].message) == "unrelated"
    listed = report.read(tmp_path)["nondeterministic_ops"]
    assert listed == [str(w.message).split()[0] for w in ours] and "2d" in listed[0] and "3d" in listed[1]


@pytest.mark.parametrize("silence", [lambda: warnings.simplefilter("ignore"), warnings.resetwarnings])
def test_ops_are_listed_whatever_the_script_does_to_warnings(tmp_path, silence):
    with warnings.catch_warnings(record=True), samebits.reproducible(warn_only=True, run_dir=tmp_path):
        silence()
        thread = threading.Thread(target=unpool)
        thread.start()
        thread.join()
    assert len(report.read(tmp_path)["nondeterministic_ops"]) == 1


@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
def test_the_scripts_own_warn_only_lets_no_op_through():
    with pytest.raises(RuntimeError, match="--warn-only"), samebits.reproducible():
        torch.use_deterministic_algorithms(True, warn_only=True)
        unpool()


def test_ops_are_listed_when_native_code_sets_warn_only(tmp_path):
    with pytest.warns(UserWarning, match="but you set"), samebits.reproducible(run_dir=tmp_path):
        flags._set_algorithms(True, warn_only=True)
        unpool()
    assert len(report.read(tmp_path)["nondeterministic_ops"]) == 1


def test_attention_runs_with_warn_only_cleared():
    """The CUDA guards, on the CPU's keys."""
    seen = []

    def spied(original):
        def kernel(*args, **kwargs):
            seen.append(torch.is_deterministic_algorithms_warn_only_enabled())
            return original(*args, **kwargs)

        return attention.strict(kernel)

    def gradient(attend=F.scaled_dot_product_attention):
        q = torch.linspace(-1, 1, 256).view(1, 2, 16, 8).requires_grad_()
        return torch.autograd.grad(attend(q, q, q, is_causal=True).square().sum(), q)[0]

    plain = gradient()
    dispatch.override("scaled_dot_product_attention", "AutogradCPU", spied)
    dispatch.override("_scaled_dot_product_flash_attention_for_cpu_backward", "CPU", spied)
    with samebits.reproducible(warn_only=True):
        assert torch.equal(gradient(), plain) and seen == [False, False]
        compiled = torch.compile(lambda *a, **k: F.scaled_dot_product_attention(*a, **k), backend="aot_eager")
        assert torch.equal(gradient(compiled), plain) and not any(seen)
        assert torch.is_deterministic_algorithms_warn_only_enabled() and not torch.backends.cuda.cudnn_sdp_enabled()


def test_overlapping_strict_calls_and_leaving_meanwhile():
    first, second = flags.strictly(), flags.strictly()
    with samebits.reproducible(warn_only=True):
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert not torch.is_deterministic_algorithms_warn_only_enabled() and flags.warn_only()
    second.__exit__(None, None, None)
    assert not torch.are_deterministic_algorithms_enabled() and not flags.warn_only()


def test_cudnn_attention_backward_is_refused_only_under_the_mode():
    kernel = attention.refused(lambda keys: "ran")
    assert kernel(None) == "ran"
    with pytest.raises(UnsupportedError, match="CUDNN_ATTENTION"), samebits.reproducible(warn_only=True):
        kernel(None)
