"""transformers' models get our kernels under the mode, and give what they give without it."""

import inspect
import pickle
import subprocess
import sys
from functools import cache, partial, wraps
from importlib.util import find_spec
from types import FunctionType, SimpleNamespace

import pytest
import torch

import samebits
from samebits.mode.compat.huggingface import hooks, replacements
from samebits.runtime import level, libraries
from samebits.tools.bench.models import language_model
from tests.harness import DEVICES, counting, overridden

pytestmark = pytest.mark.skipif(find_spec("transformers") is None, reason="needs transformers")

EXPERTS = {"permute_tokens", "grouped_mm", "unpermute_tokens"}
KERNELS = {
    "llama": {"fused_cross_entropy"},
    "qwen3_moe": {"fused_cross_entropy", *EXPERTS},
    "qwen3_next": {"fused_cross_entropy", "causal_conv1d", "gated_delta_rule", *EXPERTS},
    "mamba2": {"fused_cross_entropy", "causal_conv1d", "mamba2_scan"},
}
HOOKED = set().union(*KERNELS.values())
each_model = pytest.mark.parametrize("kind", KERNELS)
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def cpu_as_gpu(monkeypatch):
    """Outside the mode too, so that only the switch keeps our kernels away."""
    monkeypatch.setattr(level, "all_on_cpu", True)
    with samebits.precision("ieee"):  # TF32's error would send some tokens to other experts.
        yield


def built(kind, device="cpu", **options):
    """With weights large enough that every layer matters."""
    torch.manual_seed(0)
    model = language_model(kind, torch.device(device), True, torch.float32, **options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-3, 0)
            elif weight.dim() > 1:
                weight.normal_(0, weight.size(-1) ** -0.5)
    return model.train()


@cache
def tokens(device="cpu"):
    return torch.randint(1, 128, (2, 70), generator=torch.Generator().manual_seed(0)).to(device)


def forward(model, **options):
    ids = tokens(model.device.type)
    return model(ids, labels=ids.masked_fill(ids < 9, -100), use_cache=False, **options)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [weight.grad for weight in model.parameters()]


def step(model, **options):
    out = forward(model, **options)
    return [out.loss.detach(), out.logits.detach(), *gradients(model, out.loss)]


def assert_near(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a - b).norm() <= (2e-3 if a.is_cuda else 1e-4) * b.norm()


@each_model
@each_device
def test_a_model_gets_our_kernels_and_loses_them(kind, device):
    model = built(kind, device)
    mask = (torch.arange(70, device=device) < torch.tensor([[70], [50]], device=device)).long()
    options = {"attention_mask": mask, "num_items_in_batch": torch.tensor(99)}
    before = step(model, **options)
    with overridden() as ran:
        ours = step(model, **options)
        late = forward(model, **options).loss
    assert HOOKED & set(ran) == KERNELS[kind]
    assert_near(ours, before)
    assert_near(gradients(model, late), before[2:])
    with counting() as ran:
        after = step(model, **options)
    assert not ran
    assert device == "cuda" or all(map(torch.equal, after, before))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
def test_half_precision_keeps_its_dtypes(kind, autocast):
    model, ids = built(kind) if autocast else built(kind).bfloat16(), tokens()[:1, :8]
    with torch.autocast("cpu", torch.bfloat16, autocast):
        theirs = model(ids, labels=ids, use_cache=False)
        with overridden() as ran:
            ours = model(ids, labels=ids, use_cache=False)
    assert HOOKED & set(ran) == KERNELS[kind]
    assert ours.logits.dtype == theirs.logits.dtype
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=0.02, atol=0)
    assert all(grad.isfinite().all() for grad in gradients(model, ours.loss))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
@each_device
def test_a_checkpoint_is_recomputed_across_the_edge_of_the_mode(kind, reentrant, device):
    model = built(kind, device)
    expected = step(model)[2:]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with overridden():
        inside = forward(model).loss
    outside = forward(model).loss
    assert_near(gradients(model, inside), expected)
    assert not (level.current or torch.are_deterministic_algorithms_enabled())
    with overridden():
        assert_near(gradients(model, outside), expected)
        assert level.current and torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
@each_device
def test_generation_with_a_cache(kind, device):
    model = built(kind, device).eval()
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(tokens(device)[:, :9], **options).logits
    with overridden() as ran:
        assert_near(model.generate(tokens(device)[:, :9], **options).logits, expected)
    assert HOOKED & set(ran) == KERNELS[kind] - {"fused_cross_entropy"}


def test_packed_sequences_are_kept_apart():
    if libraries.release("transformers") < hooks._PACKING_SINCE:
        pytest.skip("this release's own code runs packed batches")
    model, ids = built("mamba2"), tokens()[:, :12]
    mixer, hidden = model.backbone.layers[0].mixer, model.backbone.embeddings(ids)
    alone = torch.cat([mixer(hidden[:, :5]), mixer(hidden[:, 5:])], 1)
    seq_idx = (torch.arange(12) >= 5).int().expand(2, -1)
    with overridden():
        assert_near([mixer(hidden, seq_idx=seq_idx)], [alone])
    layer, bounds = built("qwen3_next").model.layers[0].linear_attn, torch.tensor([0, 5, 12], dtype=torch.int32)
    alone = torch.cat([layer(hidden[:1, :5]), layer(hidden[:1, 5:])], 1)
    with overridden():
        assert_near([layer(hidden[:1], seq_idx=seq_idx[:1], cu_seq_lens_q=bounds)], [alone])


def test_a_packed_scan_ends_in_the_state_of_each_rows_last_sequence():
    x, dt, A, B = torch.randn(2, 6, 2, 4), torch.rand(2, 6, 2), -torch.rand(2), torch.randn(2, 6, 1, 4)
    seq_idx = (torch.arange(6) >= 4).int().expand(2, -1)
    packed = replacements.scan(x, dt, A, B, B, 16, return_final_states=True, seq_idx=seq_idx)[1]
    last = replacements.scan(x[:, 4:], dt[:, 4:], A, B[:, 4:], B[:, 4:], 16, return_final_states=True)[1]
    torch.testing.assert_close(packed, last)


def test_the_users_own_choices_stand():
    model = built("qwen3_moe", experts_implementation="eager")
    model.loss_function = lambda logits, *_, **__: logits.mean()
    with overridden() as ran:
        step(model)
    assert not HOOKED & set(ran)


def test_experts_of_another_kind_and_cpu_models_run_their_own_code(monkeypatch):
    monkeypatch.setattr(level, "all_on_cpu", False)
    model = built("qwen3_moe")
    with samebits.reproducible(), counting() as ran:
        forward(model)
    assert not HOOKED & set(ran)
    for layer in model.model.layers:
        layer.mlp.experts.is_concatenated = False
    with overridden() as ran:
        forward(model)
    assert HOOKED & set(ran) == {"fused_cross_entropy"}


def test_function_transforms_and_pickling_go_on_working():
    model = built("mamba2")

    def loss(weights):
        return torch.func.functional_call(model, weights, tokens(), {"labels": tokens(), "use_cache": False}).loss

    weights = dict(model.named_parameters())
    expected = torch.autograd.grad(loss(weights), list(weights.values()))
    with overridden():
        assert_near(torch.func.grad(loss)(weights).values(), expected)
        assert_near(step(pickle.loads(pickle.dumps(model))), step(model))


def test_a_compiled_hook_follows_the_switch():
    model = built("llama")
    logits, labels = torch.randn(2, 70, 128), tokens()
    compiled = torch.compile(lambda x: model.loss_function(x, labels, 128), fullgraph=True, backend="eager")
    with overridden() as inside:
        ours = compiled(logits)
    with counting() as outside:
        assert_near([ours], [compiled(logits)])
    assert inside["fused_cross_entropy"] == 1 and not outside


def as_theirs(function, name):
    return FunctionType(function.__code__, {"__name__": "transformers.other"}, name, function.__defaults__)


def test_a_release_with_other_hooks_runs_its_own_code():
    def later(hidden_states, weight, bias=None, activation=None, stride=1, **kwargs):
        return "theirs"

    causal_conv1d_fn = as_theirs(later, "causal_conv1d_fn")
    module = SimpleNamespace(causal_conv1d_fn=causal_conv1d_fn)
    hooks._hook_functions(hooks._REPLACEABLE["mamba2"], module)
    hooks._hook_loss(module)
    hooks._hook_experts(module)
    assert list(vars(module)) == ["causal_conv1d_fn"]
    assert inspect.signature(module.causal_conv1d_fn) == inspect.signature(causal_conv1d_fn)
    with overridden(), pytest.warns(samebits.SamebitsWarning, match="doesn't know the arguments of causal_conv1d_fn"):
        assert module.causal_conv1d_fn(torch.ones(1, 2, 3), torch.ones(2, 4)) == "theirs"


def test_an_old_release_keeps_the_calls_that_it_computes_otherwise(monkeypatch):
    def conv(hidden_states, weight, bias=None, activation=None, **kwargs):
        return "theirs"

    def mixer(zxbcdt, ngroups=1, **kwargs):
        return "theirs"

    module = SimpleNamespace(
        causal_conv1d_fn=as_theirs(conv, "conv"),
        mamba2_split_conv1d_scan_combined=as_theirs(mixer, "mixer"),
        MambaRMSNormGated=lambda hidden_size, eps: None,
    )
    with monkeypatch.context() as patch:
        patch.setattr("transformers.__version__", "5.19.0")
        hooks._hook_functions(hooks._REPLACEABLE["mamba2"], module)
    x = torch.ones(1, 2, 3)
    convolve, mix = partial(module.causal_conv1d_fn, x, x[0]), partial(module.mamba2_split_conv1d_scan_combined, x)
    with overridden():
        assert torch.is_tensor(convolve(seq_idx=None)) and mix(ngroups=1) is None
        assert convolve(seq_idx=torch.tensor([[0, 1, 1]])) == mix(ngroups=8) == "theirs"


def test_the_trainer_still_knows_the_causal_loss():
    """It divides by the number of shifted labels only if it finds this very function."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    model = built("llama")
    with overridden() as ran:
        forward(model)
        assert LOSS_MAPPING[model.loss_type] is ForCausalLMLoss
    assert ran["fused_cross_entropy"] and model.loss_function is ForCausalLMLoss


@pytest.mark.parametrize(
    ("module", "name", "kernel"),
    [
        ("torch.nn.functional", "cross_entropy", "fused_cross_entropy"),
        ("transformers.loss.loss_utils", "fixed_cross_entropy", "fused_cross_entropy"),
        ("transformers.integrations.moe", "_grouped_linear", "grouped_mm"),
        ("transformers.models.qwen3_next.modeling_qwen3_next", "l2norm", "gated_delta_rule"),
    ],
)
def test_a_function_that_the_user_has_patched_runs(module, name, kernel, monkeypatch):
    model = built("qwen3_next")
    with overridden() as ran:
        forward(model)
    assert ran[kernel]
    stock = getattr(sys.modules[module], name)
    patched = wraps(stock)(lambda *args, **options: stock(*args, **options) / 2)
    monkeypatch.setattr(sys.modules[module], name, patched)
    with overridden() as ran:
        ours = step(model)
    assert not ran[kernel]
    assert_near(ours, step(model))
    assert not hooks._intact(sys.modules[module], (name,))(), "a patch from before the first entry would be missed"


def assert_as_without_the_mode(run, kernels):
    with overridden() as ran:
        ours = run()
    assert HOOKED & set(ran) == kernels
    assert_near(ours, run())


def test_logits_may_be_changed_before_the_backward_pass():
    def run():
        out = forward(model)
        return gradients(model, out.loss + out.logits.div_(2).square().mean())

    model = built("llama")
    assert_as_without_the_mode(run, KERNELS["llama"])


def test_training_goes_on_from_a_cache():
    def run():
        with torch.no_grad():
            name, past = list(model(tokens()[:, :9], use_cache=True).items())[-1]
        return gradients(model, model(tokens(), labels=tokens(), use_cache=True, **{name: past}).loss)

    model = built("mamba2")
    assert_as_without_the_mode(run, KERNELS["mamba2"])


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
def test_a_gradient_penalty(kind):
    def run():
        first = torch.autograd.grad(forward(model).loss, list(model.parameters()), create_graph=True)
        return gradients(model, sum(grad.square().sum() for grad in first))

    model = built(kind, attn_implementation="eager")
    assert_as_without_the_mode(run, KERNELS[kind])


def test_dynamo_leaves_our_ops_out_of_exports_and_function_transforms():
    model, labels, logits = built("llama"), tokens()[0], torch.randn(2, 70, 128)

    class Loss(torch.nn.Module):
        def forward(self, x):
            return model.loss_function(x, labels, 128)

    each_gradient = torch.vmap(torch.func.grad(Loss()))
    with overridden():
        assert "ops.samebits" not in torch.export.export(Loss(), (logits[0],), strict=True).graph_module.code
        ours = torch.compile(each_gradient, fullgraph=True, backend="eager")(logits)
    assert_near([ours], [each_gradient(logits)])


IMPORT_ORDER = """
import sys, torch, samebits
from samebits.tools.bench.models import language_model
from samebits.runtime import level, usage

level.all_on_cpu = True
build = lambda kind: language_model(kind, torch.device("cpu"), True, torch.float32)
models = [build("qwen3_next")]
call = lambda: models[0](torch.ones(1, 4).long(), use_cache=False).logits.sum()
early = torch.utils.checkpoint.checkpoint(call, use_reentrant=False)
with samebits.reproducible():
    early.backward()
    assert not any("modeling_mamba2" in name for name in sys.modules)
    for model in [*models, build("mamba2")]:
        model(torch.ones(1, 4).long(), labels=torch.ones(1, 4).long())
print(*usage.ran())
"""


def test_models_imported_and_built_before_or_after_the_first_entry():
    done = subprocess.run([sys.executable, "-c", IMPORT_ORDER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) >= HOOKED
