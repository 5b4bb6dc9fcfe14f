"""Across batches, transformers' recurrent models decode to the bits of one pass, or are refused."""

import inspect

import pytest
import torch

import samebits
from samebits.errors import UnsupportedError
from tests.harness import DEVICES, assert_same_bits, counting

transformers = pytest.importorskip("transformers")

BASE = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32}
MODELS = {
    "mamba": {"state_size": 8},
    # The limit is one that transformers' own decoding ignores.
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "time_step_limit": (0.0, 0.5)},
    "qwen3_5_text": {
        **ATTENTION,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
OPS = {"mamba": "causal_conv1d", "mamba2": "mamba2_scan/stepwise", "qwen3_5_text": "gated_delta_rule/stepwise"}


def built(kind, device="cpu", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **BASE | (sizes or MODELS[kind]))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(0, weight.size(-1) ** -0.5)
    return model.to(device).eval()


def cached(model, tokens, cache):
    """Releases and models name the argument differently, and ignore a name that they don't know."""
    name = next(
        x for x in ("cache", "cache_params", "past_key_values") if x in inspect.signature(model.forward).parameters
    )
    return model(tokens, use_cache=True, **{name: cache})


def in_pieces(model, tokens, *lengths):
    cache, logits = transformers.DynamicCache(config=model.config), []
    for piece in tokens.split(lengths, 1):
        logits.append(cached(model, piece, cache).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_decoding_and_padding_move_no_bit(kind, device):
    model, tokens = built(kind, device), torch.randint(1, 64, (3, 70), device=device)
    padded = torch.nn.functional.pad(tokens, (5, 0))
    where = {"attention_mask": padded != 0, "position_ids": (padded != 0).cumsum(1) - 1}
    with samebits.precision("ieee"):
        stock = model(tokens, use_cache=False).logits
        assert not torch.equal(in_pieces(model, tokens[1:2], 67, 1, 1, 1), stock[1:2])
        with samebits.reproducible(across="batches"), counting() as ran:
            whole = model(tokens, use_cache=False).logits
            assert_same_bits(in_pieces(model, tokens[1:2], 67, 1, 1, 1), whole[1:2])
            assert_same_bits(model(padded, use_cache=False, **where).logits[:, 5:], whole)
            if kind != "mamba":
                assert_same_bits(in_pieces(model, tokens, 3, 66, 1), whole)
    assert ran[OPS[kind]]
    torch.testing.assert_close(whole, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_training_has_the_bits_of_inference_and_the_models_own_gradients(kind):
    model, tokens = built(kind), torch.randint(1, 64, (2, 9))

    def step():
        out = model.train()(tokens, labels=tokens, use_cache=False)
        return out.logits.detach(), torch.autograd.grad(out.loss, list(model.parameters()))

    with samebits.reproducible(across="batches"):
        ours = step()
        with torch.no_grad():
            assert_same_bits(model.eval()(tokens).logits, ours[0])
    torch.testing.assert_close(ours, step(), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_what_cannot_match_one_pass_is_refused():
    mamba, mamba2, tokens = built("mamba"), built("mamba2"), torch.randint(1, 64, (1, 6))
    lightning = built("minimax", **ATTENTION, layer_types=["linear_attention"], num_local_experts=2)
    with samebits.reproducible(across="batches"):
        with pytest.raises(UnsupportedError, match="prefill from a cache"):
            in_pieces(mamba, tokens, 3, 3)
        with pytest.raises(UnsupportedError, match="MiniMaxLightningAttention"):
            lightning(tokens, use_cache=False)
        cache = transformers.DynamicCache(config=mamba2.config)
        cached(mamba2, tokens, cache)
        states = cache.layers[0].recurrent_states
        states[0] = states[0].bfloat16()
        with pytest.raises(UnsupportedError, match="mamba2_selective_state_update"):
            cached(mamba2, tokens[:, :1], cache)
    assert lightning(tokens, use_cache=False).logits.isfinite().all()


@torch.no_grad()
def test_recurrent_gemma_is_refused_only_from_a_cache():
    model = built("recurrent_gemma", **ATTENTION, lru_width=32, num_hidden_layers=3)
    tokens = torch.randint(1, 64, (2, 6))
    with samebits.reproducible(across="batches"):
        assert_same_bits(model(tokens[:1], use_cache=False).logits, model(tokens, use_cache=True).logits[:1])
        for length in (1, 3):
            with pytest.raises(UnsupportedError, match="recurrent block from a cache"):
                model(tokens[:, :length], position_ids=torch.arange(6, 6 + length)[None], use_cache=True)
