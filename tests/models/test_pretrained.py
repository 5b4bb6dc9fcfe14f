"""Pretrained models on the CPU, as their users load them. The first run downloads 500 MB."""

import itertools

import pytest
import torch

import samebits
from samebits.testing import assert_batch_invariant
from tests.models import checks

transformers = pytest.importorskip("transformers")

PROMPTS = [
    "The meaning of life is",
    "In a shocking finding, scientists discovered a herd of unicorns in a valley",
    "Hi",
]


def sentences():
    subjects = ["It", "The cat", "A rather old sailor", "My neighbour's youngest daughter"]
    verbs = ["sleeps", "wrote a letter", "is baking bread", "has never seen the sea"]
    ends = [".", " today.", " in the rain.", ", or so they say."]
    return [f"{subject} {verb}{end}" for subject, verb, end in itertools.product(subjects, verbs, ends)]


@pytest.mark.thorough
def test_minilm_embeds_a_sentence_alike_at_batch_sizes_1_to_64():
    library = pytest.importorskip("sentence_transformers")
    model, texts = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), sentences()

    def embed(model, texts, size):
        return model.encode(texts, batch_size=size, convert_to_tensor=True)

    def check():
        whole = embed(model, texts, 64)
        for size in (1, 2, 3, 7, 16, 33):
            yield f"batches of {size}", embed(model, texts, size), whole
        with checks.threads(3):
            threaded = embed(model, texts[::5], 8)
        yield "3 threads", threaded, whole[::5]

    checks.assert_invariant(check, "mm", "attention", "layer_norm", "sum")
    checks.assert_accurate(model, lambda model: embed(model, texts[::8], 8))
    with pytest.raises(
        AssertionError, match=r"(?s)aten\.\w+.* in SentenceTransformer\.0\..* rounds .*--across batches"
    ):
        assert_batch_invariant(model.encode, texts[::21])
    with checks.level():
        assert_batch_invariant(model.encode, texts[::21])


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer


def test_distilgpt2_generates_alike_however_it_is_run(distilgpt2):
    model, tokenizer = distilgpt2

    def generate(prompts, **options):
        """The tokens, and the logits that each was sampled from."""
        options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": True, "pad_token_id": tokenizer.pad_token_id}
        with samebits.keyed_sampling(prompts, seed=0):
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            output = model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
        return output.sequences, torch.stack(output.logits, 1)

    def check():
        alone = [generate([prompt]) for prompt in PROMPTS]
        logits = [each[0] for _, each in alone]
        yield "left padding", generate(PROMPTS)[1], logits
        yield "one pass with gradients", [model(tokens).logits[0, -5:-1].detach() for tokens, _ in alone], logits
        yield "prefilled in chunks", generate(PROMPTS[1:2], prefill_chunk_size=6)[1], logits[1:2]
        yield "static cache", generate(PROMPTS[:2], cache_implementation="static")[1], logits[:2]
        with checks.threads(3):
            threaded = generate(PROMPTS[::-2])[1]
        yield "3 threads", threaded, logits[::-2]

    checks.assert_invariant(check, "mm", "attention", "layer_norm")


def test_distilgpt2_is_as_accurate_as_by_default(distilgpt2):
    model, tokenizer = distilgpt2
    tokens = tokenizer(PROMPTS[1], return_tensors="pt").input_ids
    checks.assert_accurate(model, lambda model: model(tokens).logits)


def test_resnet18_scores_an_image_alike_in_any_batch():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = pytest.importorskip("torchvision").models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = torch.randn(5, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    checks.assert_invariant(lambda: checks.by_rows(model, images), "convolution", "mm")
    checks.assert_accurate(model, lambda model: model(images.to(model.fc.weight.dtype)))
