"""A training step of transformers' language models, unmodified.

The Qwen3-Next and Mamba-2 baselines are transformers' plain-torch fallbacks, unless a kernel package is installed.
"""

from functools import partial
from typing import Any

import torch

from samebits.tools.bench.workload import Builder, Case, Inputs, needed

_BASE = {"vocab_size": 32_000, "hidden_size": 2048, "num_hidden_layers": 4}
_BASE |= {"num_attention_heads": 16, "num_key_value_heads": 4}
_MOE = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_FULL = {
    "llama": {"intermediate_size": 5632},
    "qwen3_moe": _MOE,
    "qwen3_next": _MOE,
    "mamba2": {"num_heads": 64, "head_dim": 64, "n_groups": 1, "chunk_size": 64},
}

_SMALL_BASE = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2}
_SMALL_BASE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_SMALL_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SMALL: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 64},
    "qwen3_moe": _SMALL_MOE,
    "qwen3_next": {
        **_SMALL_MOE,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16},
}


def language_model(kind: str, device: torch.device, small: bool, dtype: torch.dtype, **options: Any) -> Any:
    """With random weights. A small one suits a CPU."""
    transformers = needed("transformers")
    sizes = _SMALL_BASE | _SMALL[kind] if small else _BASE | _FULL[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def training_step(draw: Inputs, kind: str, batch: int) -> Case:
    # Few CPUs have bfloat16 products, and emulating them is very slow.
    dtype = torch.bfloat16 if draw.device.type == "cuda" else torch.float32
    network, length = language_model(kind, draw.device, draw.scale < 0.05, dtype), draw.scaled(4096)
    tokens = draw.index(batch * length, network.config.vocab_size, "zipf").view(batch, length)
    weights = list(network.parameters())
    return Case(lambda: torch.autograd.grad(network(tokens, labels=tokens, use_cache=False).loss, weights))


WORKLOADS: dict[str, Builder] = {
    "hf llama 4L 4x4096": partial(training_step, kind="llama", batch=4),
    "hf mamba2 4L 1x4096": partial(training_step, kind="mamba2", batch=1),
    "hf qwen3_moe 4L 4x4096": partial(training_step, kind="qwen3_moe", batch=4),
    "hf qwen3_next 4L 4x4096": partial(training_step, kind="qwen3_next", batch=4),
}
