"""Workloads that are a training step of a whole model, unmodified. Their targets are in targets.csv."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from samebits.ops._core.calls import Call, forward, needed
from samebits.ops._core.draws import Draw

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


def language_model(
    kind: str, device: torch.device, small: bool, dtype: torch.dtype, layers: int | None = None, **options: Any
) -> Any:
    """With random weights. A small one suits a CPU."""
    transformers = needed("transformers")
    sizes = _SMALL_BASE | _SMALL[kind] if small else _BASE | _FULL[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes | ({"num_hidden_layers": layers} if layers else {}))
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def training_step(draw: Draw, kind: str, batch: int) -> Call:
    # Few CPUs have bfloat16 products, and emulating them is very slow.
    dtype = torch.bfloat16 if draw.device.type == "cuda" else torch.float32
    network, length = language_model(kind, draw.device, draw.scale < 0.05, dtype), draw.scaled(4096)
    tokens = draw.index(batch, length, size=network.config.vocab_size)
    weights = list(network.parameters())
    return forward(lambda: torch.autograd.grad(network(tokens, labels=tokens, use_cache=False).loss, weights))


def vision_model(draw: Draw, name: str, batch: int, side: int, segments: bool) -> Call:
    models, options = needed("torchvision").models, {"weights_backbone": None} if segments else {}
    with draw.device:
        network = models.get_model(name, **options)
    weights = list(network.parameters())
    # Batch normalisation needs two images, and the network's strides need 32 pixels.
    batch, side = max(round(batch * draw.scale), 2), max(round(side * min(draw.scale, 1) ** 0.5), 32)
    images = draw.values(batch, 3, side, side)
    classes = draw.index(batch, *[side, side] * segments, size=21 if segments else 1000, skewed=False)

    def step() -> object:
        torch.manual_seed(0)
        # Few CPUs have bfloat16 convolutions, and emulating them is very slow.
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            scores = network(images)
            loss = F.cross_entropy(scores["out"] if segments else scores, classes)
        return torch.autograd.grad(loss, weights, allow_unused=True)

    return forward(step)


def graph_network(
    draw: Draw, model: str, skewed: bool = False, nodes: int = 170_000, edges: int = 2_300_000, **options: int
) -> Call:
    kind = getattr(needed("torch_geometric").nn, model)
    nodes, edges = draw.scaled(nodes), draw.scaled(edges)
    network = kind(128, 256, num_layers=3, out_channels=40, **options).to(draw.device)
    weights = list(network.parameters())
    features, classes = draw.values(nodes, 128), draw.index(nodes, size=40, skewed=False)
    edge_index = torch.stack([draw.index(edges, size=nodes, skewed=each) for each in (False, skewed)])

    def step() -> object:
        torch.manual_seed(0)
        loss = F.cross_entropy(network(features, edge_index), classes)
        return torch.autograd.grad(loss, weights, allow_unused=True)

    return forward(step)


WORKLOADS: dict[str, Callable[[Draw], Call]] = {
    "pyg GAT 170k/2.3M": partial(graph_network, model="GAT", heads=4),
    "pyg GCN 170k/2.3M": partial(graph_network, model="GCN"),
    "pyg GCN 170k/2.3M zipf": partial(graph_network, model="GCN", skewed=True),
    "pyg GCN cora-size": partial(graph_network, model="GCN", nodes=2708, edges=10_556),
    "pyg GraphSAGE 170k/2.3M": partial(graph_network, model="GraphSAGE"),
    "torchvision deeplabv3 amp": partial(vision_model, name="deeplabv3_resnet50", batch=8, side=512, segments=True),
    "torchvision resnet50 amp": partial(vision_model, name="resnet50", batch=128, side=224, segments=False),
    "hf llama 4L 4x4096": partial(training_step, kind="llama", batch=4),
    "hf mamba2 4L 1x4096": partial(training_step, kind="mamba2", batch=1),
    "hf qwen3_moe 4L 4x4096": partial(training_step, kind="qwen3_moe", batch=4),
    "hf qwen3_next 4L 4x4096": partial(training_step, kind="qwen3_next", batch=4),
}
