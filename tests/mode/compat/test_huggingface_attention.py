"""Across batches, each attention implementation of transformers keeps the promise or is refused."""

import pytest
import torch

import samebits
from samebits.errors import UnsupportedError
from tests.harness import same_bytes

transformers = pytest.importorskip("transformers")
TOKENS, PLACES = torch.arange(40)[None] * 7 % 50 + 1, torch.arange(40)[None]


def sliding_model(implementation):
    config = transformers.MistralConfig(
        vocab_size=51, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, sliding_window=19,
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
