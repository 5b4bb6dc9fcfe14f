"""Models with random weights: of a real width on the GPU, and small on the CPU."""

import pytest
import torch

import samebits
from tests.models import checks

transformers = pytest.importorskip("transformers")

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_WIDE = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2816, "vocab_size": 8000}
_NARROW = {"hidden_size": 192, "num_attention_heads": 4, "intermediate_size": 400, "vocab_size": 300}
_OWN = {
    "llama": {"num_key_value_heads": 2},
    "qwen3_moe": {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 192},
    "bert": {},
    "vit": {"image_size": 64, "patch_size": 8},
}


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


def build(kind, device, dtype, **options):
    sizes = (_WIDE if device == "cuda" else _NARROW) | _OWN[kind]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, **sizes)
    auto = transformers.AutoModel if kind in ("bert", "vit") else transformers.AutoModelForCausalLM
    with samebits.reproducible(0, deterministic=False), torch.device(device):
        return auto.from_config(config, dtype=dtype, **options).eval()


def texts(model):
    lengths = (301, 17, 130, 64) if model.device.type == "cuda" else (70, 4, 33)
    return checks.texts(lengths, model.config.vocab_size, model.device)


@pytest.mark.parametrize(
    ("device", "kind", "dtype", "attention"),
    [
        ("cpu", "llama", F32, "sdpa"),
        ("cpu", "llama", F32, "eager"),
        ("cpu", "qwen3_moe", F32, "sdpa"),
        on_gpu("llama", BF16, "sdpa"),
        on_gpu("llama", BF16, "eager"),
        on_gpu("llama", F32, "sdpa"),
        on_gpu("qwen3_moe", BF16, "sdpa"),
    ],
    ids=str,
)
def test_a_language_models_logits_are_those_of_each_text_alone(device, kind, dtype, attention):
    model = build(kind, device, dtype, attn_implementation=attention)
    rows = texts(model)
    checks.assert_invariant(lambda: checks.language_model(model, rows), "mm", "mean")
    if kind == "qwen3_moe":
        # One of float64's rows may go to another expert, and PyTorch has no grouped product for it.
        model.set_experts_implementation("eager")
    checks.assert_accurate(model, lambda model: model(rows[0][None]).logits)


@pytest.mark.parametrize(("device", "dtype"), [("cpu", F32), on_gpu(F32), on_gpu(F16)], ids=str)
def test_berts_states_are_those_of_each_text_alone(device, dtype):
    model = build("bert", device, dtype)
    rows = texts(model)
    checks.assert_invariant(lambda: checks.encoder(model, rows), "mm", "attention", "layer_norm")
    checks.assert_accurate(model, lambda model: model(rows[0][None]).last_hidden_state)


@pytest.mark.parametrize(("device", "autocast"), [("cpu", False), on_gpu(False), on_gpu(True)])
def test_a_vits_results_are_those_of_each_image_alone(device, autocast):
    model = build("vit", device, F32)
    images = torch.randn(7, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)

    def pooled(model, images):
        with torch.autocast(device, BF16, enabled=autocast):
            return model(images).pooler_output

    checks.assert_invariant(lambda: checks.by_rows(lambda x: pooled(model, x), images), "convolution", "attention")
    checks.assert_accurate(model, lambda model: pooled(model, images))


@pytest.mark.parametrize(("device", "dtype", "count", "most"), [("cpu", F32, 20, 8), on_gpu(BF16, 1000, 128)], ids=str)
def test_completions_of_one_prompt_in_random_company_give_one_result(device, dtype, count, most):
    model, new = build("llama", device, dtype), 4 if device == "cpu" else 16
    (prompt,) = checks.texts([24], model.config.vocab_size, device)
    options = {"do_sample": True, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}

    def completions():
        """Each one's tokens and logits. About half of a batch is the prompt, and the rest has other lengths."""
        generator, done = torch.Generator().manual_seed(1), 0
        while done < count:
            size = int(torch.randint(1, most + 1, (), generator=generator))
            lengths = torch.randint(1, 2 * len(prompt), (size,), generator=generator).tolist()
            others = checks.texts(lengths, model.config.vocab_size, device)
            ours = (torch.rand(size, generator=generator) < 0.5).tolist()
            batch = checks.padded(
                [prompt if is_ours else other for is_ours, other in zip(ours, others, strict=True)], "left"
            )
            del batch["position_ids"]
            with samebits.keyed_sampling([-1 if is_ours else at for at, is_ours in enumerate(ours)], seed=0):
                output = model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
            results = output.sequences[:, -new:].cpu(), torch.stack(output.logits, 1).cpu()
            for at in [at for at, is_ours in enumerate(ours) if is_ours][: count - done]:
                done += 1
                yield samebits.digest([each[at] for each in results])

    control = completions()
    first = next(control)
    assert any(each != first for each in control)
    with checks.level("mm", "attention"):
        found = list(completions())
    assert (len(found), len(set(found))) == (count, 1)
