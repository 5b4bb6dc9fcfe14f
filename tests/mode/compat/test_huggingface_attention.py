"""Across batches, each attention implementation of transformers keeps the promise or is refused."""

import pytest
import torch

import samebits
from samebits.errors import UnsupportedError
from tests.harness import same_bytes

transformers = pytest.importorskip("transformers")
TOKENS, PLACES = torch.arange(40)[None] * 7 % 50 + 1, torch.arange(40)[None]


def sliding_model(implementation, window=19):
    config = transformers.MistralConfig(
        vocab_size=51, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, sliding_window=window,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


@torch.no_grad()
def differing(model):
    padded = torch.nn.functional.pad(TOKENS, (7, 3))
    places = ((padded > 0).cumsum(1) - 1).clamp(min=0)
    packed, restarting = (torch.cat([x[:, :13], x], 1) for x in (TOKENS, PLACES))
    found = {
        "padded": model(padded, attention_mask=padded > 0, position_ids=places).logits[:, 7:-3],
        "packed": model(packed, position_ids=restarting, use_cache=False).logits[:, 13:],
    }
    for cache in transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 50):
        parts = TOKENS.split([5, 1, 24, 1, 9], 1)
        found[type(cache).__name__] = torch.cat([model(x, past_key_values=cache).logits for x in parts], 1)
    whole = model(TOKENS).logits
    return [name for name, logits in found.items() if not same_bytes(logits, whole)]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_packing_and_caches_change_no_bit(implementation):
    model = sliding_model(implementation)
    assert differing(model)
    with samebits.reproducible(across="batches"):
        assert differing(model) == []


def generated(model, prompts):
    """Each step's logits, but for the first, which `generate` takes from the padding."""
    steps = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    first = {"prefix_allowed_tokens_fn": lambda _, tokens: [3] if len(tokens) == prompts.shape[1] else range(3, 51)}
    # Left to itself, it would count new tokens' positions on from the padding's, which is 0.
    places = {"attention_mask": (prompts > 0).long(), "position_ids": (prompts > 0).cumsum(1) - 1}
    return torch.stack(model.generate(prompts, pad_token_id=0, **places, **steps, **first).logits, 1)[0, 1:]


@torch.no_grad()
def continued(model, tokens, turns):
    """The last logits, after turns of these lengths through a cache."""
    cache, places, stop = transformers.DynamicCache(), ((tokens > 0).cumsum(1) - 1).clamp(min=0), 0
    for part, positions in zip(tokens.split(turns, 1), places.split(turns, 1), strict=True):
        stop += part.shape[1]
        logits = model(part, attention_mask=tokens[:, :stop] > 0, position_ids=positions, past_key_values=cache).logits
    return logits[0, -9:]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_between_tokens_changes_no_bit(device, implementation):
    model, tokens = sliding_model(implementation, None).to(device), TOKENS.to(device)
    padded = torch.cat([torch.nn.functional.pad(tokens, (0, 7)), torch.cat([tokens, tokens[:, :7]], 1)])
    turns = torch.cat([tokens[:, :31], tokens[:, :5] * 0, tokens[:, 31:]], 1)

    def same():
        return [
            same_bytes(generated(model, padded), generated(model, tokens)),
            same_bytes(continued(model, turns, [31, 14]), continued(model, tokens, [40])),
        ]

    assert not all(same())
    with samebits.reproducible(across="batches"):
        assert same() == [True, True]


def test_flash_attention_is_refused_with_a_remedy():
    from transformers.integrations import flash_attention

    model = sliding_model("sdpa")
    # Asking for it by name would need the package.
    model.config._attn_implementation_internal = "flash_attention_2"
    with samebits.reproducible(across="batches"):
        with pytest.raises(UnsupportedError, match=r"flash_attention_2.*attn_implementation='sdpa'"):
            model(TOKENS)
        with pytest.raises(UnsupportedError, match="flash attention"):
            flash_attention._flash_attention_forward(*[torch.zeros(1, 2, 1, 8)] * 3, None, 2, True)
