"""The workloads of `across="hardware"`: whole training steps at real widths. Their targets are in targets.csv."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samebits.ops._core.calls import Call, needed
from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary.program import batch_size, classes, is_tiny
from samebits.tools.bench.results import REPDL

_TINY = {"vocab_size": 128, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


@dataclass
class Step(Call):
    with_repdl: Callable[[], Call] | None = None


def _step(
    draw: Draw,
    network: nn.Module,
    loss: Callable[[nn.Module], Tensor],
    amp: bool = False,
    adam: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
) -> Step:
    """With clipping and the optimizer, which the level replaces too. At a rate of 0, no step changes a later one."""
    weights = list(network.to(draw.device).train().parameters())
    optimizer = adam(weights, lr=0.0, weight_decay=0.01)

    def step() -> list[Tensor]:
        torch.manual_seed(0)
        with torch.autocast(draw.device.type, torch.bfloat16, enabled=amp):
            value = loss(network)
        value.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        optimizer.zero_grad()
        return gradients

    return Step(step, ())


def _image_loss(draw: Draw, rows: int) -> Callable[[nn.Module], Tensor]:
    rows, side = batch_size(draw, rows), 32 if is_tiny(draw) else 224
    images, labels = draw.values(rows, 3, side, side), classes(draw, rows, of=1000)
    return lambda network: F.cross_entropy(network(images), labels)


def resnet(draw: Draw, rows: int) -> Step:
    """The one model here whose layers RepDL has. Its pooling and its loss stay PyTorch's."""
    network, loss = needed("torchvision").models.resnet18(), _image_loss(draw, rows)

    def with_repdl() -> Call:
        repdl = needed(REPDL)
        # It replaces the layers of the network that it is given.
        return _step(draw, repdl.from_torch_module(copy.deepcopy(network)), loss, adam=repdl.optim.Adam)

    step = _step(draw, network, loss, adam=torch.optim.Adam)
    step.with_repdl = with_repdl
    return step


def vit(draw: Draw, rows: int, layers: int) -> Step:
    sizes = (32, 16, 1, 2, 32, 32) if is_tiny(draw) else (224, 16, layers, 12, 768, 3072)
    network = needed("torchvision").models.VisionTransformer(*sizes)
    # It starts as zeros, which would make every other gradient 0.
    network.heads.head.reset_parameters()
    return _step(draw, network, _image_loss(draw, rows))


def text(draw: Draw, name: str, rows: int, length: int, amp: bool = False, **sizes: Any) -> Step:
    kind = getattr(needed("transformers"), name)
    if is_tiny(draw):
        sizes, rows, length = _TINY | {"intermediate_size": 32, "bos_token_id": 0, "eos_token_id": 0}, 2, 16
    with draw.device:
        network = kind(kind.config_class(**sizes, use_cache=False))
    rows = max(round(rows * draw.scale), 1)
    tokens = draw.index(rows, length, size=network.config.vocab_size)
    labels = classes(draw, rows, of=2) if "Classification" in name else tokens
    return _step(draw, network, lambda network: network(tokens, labels=labels).loss, amp)


def graph(draw: Draw, model: str, **options: int) -> Step:
    network = getattr(needed("torch_geometric").nn, model)(128, 256, 3, 40, dropout=0.5, **options)
    nodes, edges = draw.scaled(10_000), draw.scaled(100_000)
    x, labels, pairs = draw.values(nodes, 128), classes(draw, nodes, of=40), classes(draw, 2, edges, of=nodes)
    return _step(draw, network, lambda network: F.cross_entropy(network(x, pairs), labels))


def lstm(draw: Draw) -> Step:
    rows, length, width = (2, 4, 32) if is_tiny(draw) else (batch_size(draw, 32), 64, 512)
    x, wanted = draw.values(length, rows, width), draw.values(length, rows, width)
    return _step(draw, nn.LSTM(width, width, 2), lambda network: F.mse_loss(network(x)[0], wanted))


_gpt2 = partial(text, name="GPT2LMHeadModel")
_bert = partial(text, name="BertForSequenceClassification", length=128)
_llama = partial(text, name="LlamaForCausalLM", num_attention_heads=16, num_key_value_heads=4)
_gpu_llama = partial(_llama, rows=4, length=1024, hidden_size=2048, intermediate_size=5632, num_hidden_layers=4)
_cpu_llama = partial(
    _llama, rows=1, length=512, hidden_size=1024, intermediate_size=2816, num_hidden_layers=2, vocab_size=8000
)

WORKLOADS: dict[str, Callable[[Draw], Step]] = {
    "step bert float32": partial(_bert, rows=32),
    "step gpt2 float32": partial(_gpt2, rows=8, length=512),
    "step llama bfloat16": partial(_gpu_llama, amp=True),
    "step llama float32": _gpu_llama,
    "step resnet18 float32": partial(resnet, rows=128),
    "step vit float32": partial(vit, rows=32, layers=12),
    "cpu step bert float32": partial(_bert, rows=4, num_hidden_layers=2),
    "cpu step gat float32": partial(graph, model="GAT", heads=4),
    "cpu step gcn float32": partial(graph, model="GCN"),
    "cpu step gpt2 float32": partial(_gpt2, rows=1, length=256, num_hidden_layers=2),
    "cpu step llama bfloat16": partial(_cpu_llama, amp=True),
    "cpu step llama float32": _cpu_llama,
    "cpu step lstm float32": lstm,
    "cpu step resnet18 float32": partial(resnet, rows=8),
    "cpu step vit float32": partial(vit, rows=4, layers=2),
}
