"""The workloads of `across="batches"`. Their targets are in targets.csv."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import needed
from samebits.ops._core.draws import Draw
from samebits.tools.bench.models import language_model
from samebits.tools.bench.ordinary.program import (
    ONE_SIZE,
    SHORT_CYCLE,
    Program,
    Sweep,
    batch_size,
    is_tiny,
    padding_mask,
    sizes,
    training,
)

_LAYERS, _PROMPT, _NEW_TOKENS = 8, 64, 8
# Inputs and outputs of three linear layers of a Llama with 7B weights. Together they fit in no GPU's cache.
_LINEARS = ((4096, 4096), (4096, 11008), (11008, 4096))
_ROWS = [2**power for power in range(15)]
# Up to this many rows a step repeats its products, or waiting for the GPU would be much of its time.
_FEW_ROWS, _REPEATS = 256, 4


def _llama(draw: Draw) -> Any:
    # Few CPUs have bfloat16 products, and emulating them is very slow.
    dtype = torch.bfloat16 if draw.device.type == "cuda" else torch.float32
    return language_model("llama", draw.device, is_tiny(draw), dtype, layers=None if is_tiny(draw) else _LAYERS).eval()


def _tokens(draw: Draw, network: Any, rows: int, length: int) -> list[tuple[Tensor]]:
    """Of one size, so that cuDNN has few sizes of attention to plan for the default."""
    return [(draw.index(rows, length, size=network.config.vocab_size),) for _ in range(ONE_SIZE)]


def generate(draw: Draw, rows: int) -> Program:
    network, mask = _llama(draw), padding_mask(draw, rows, _PROMPT).flip(1).long()
    options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}

    def step(tokens: Tensor, new: int) -> list[Tensor]:
        output = network.generate(tokens * mask, attention_mask=mask, min_new_tokens=new, max_new_tokens=new, **options)
        # Later ones can't be held against the default's, once a near tie has gone the other way.
        return [output.logits[0]]

    # The first batch is never timed, so it can be short.
    first, second = _tokens(draw, network, rows, _PROMPT)
    return Program(step, [(*first, 2), (*second, 2 if is_tiny(draw) else _NEW_TOKENS)])


def prefill(draw: Draw) -> Program:
    network = _llama(draw)
    step = torch.no_grad()(lambda tokens: [network(tokens, use_cache=True, logits_to_keep=1).logits])
    return Program(step, _tokens(draw, network, 8, draw.scaled(1024)))


def training_step(draw: Draw) -> Program:
    network = _llama(draw)
    batches = _tokens(draw, network, 4, draw.scaled(2048))
    return training(draw, network, lambda tokens: network(tokens, labels=tokens, use_cache=False).loss, batches)


def products(draw: Draw, dtype: torch.dtype) -> Sweep:
    shrink = 64 if is_tiny(draw) else 1
    weights = [draw.values(outputs // shrink, inputs // shrink, dtype=dtype) for inputs, outputs in _LINEARS]
    counts = [rows for rows in _ROWS if rows <= max(_ROWS[-1] * draw.scale, 2)]
    inputs = {weight.shape[1]: draw.values(counts[-1], weight.shape[1], dtype=dtype) for weight in weights}

    def step(*rows: Tensor) -> list[Tensor]:
        for _ in range(_REPEATS if len(rows[0]) <= _FEW_ROWS else 1):
            results = [F.linear(x, weight) for x, weight in zip(rows, weights, strict=True)]
        return results

    batches = [tuple(inputs[weight.shape[1]][:rows] for weight in weights) for rows in counts]
    return Sweep(step, batches, labels=[f"M={rows}" for rows in counts])


def embeddings(draw: Draw) -> Program:
    """all-MiniLM-L6-v2's architecture and pooling, with random weights."""
    transformers, tiny = needed("transformers"), is_tiny(draw)
    config = transformers.BertConfig(
        vocab_size=128 if tiny else 30_522,
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=12,
        num_hidden_layers=1 if tiny else 6,
    )
    network, rows = transformers.BertModel(config, add_pooling_layer=False).eval(), batch_size(draw, 32)

    @torch.inference_mode()
    def step(tokens: Tensor, mask: Tensor) -> list[Tensor]:
        states = network(tokens, attention_mask=mask).last_hidden_state
        return [F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))]

    masks = [padding_mask(draw, rows, length).long() for length in sizes(48, SHORT_CYCLE)]
    return Program(step, [(draw.index(*mask.shape, size=config.vocab_size) * mask, mask) for mask in masks])


PROGRAMS: dict[str, Callable[[Draw], Program]] = {
    "cpu embeddings": embeddings,
    "llama generate batch 1": partial(generate, rows=1),
    "llama generate batch 32": partial(generate, rows=32),
    "llama prefill 8x1024": prefill,
    "llama training step 4x2048": training_step,
    "products bfloat16": partial(products, dtype=torch.bfloat16),
    "products float32": partial(products, dtype=torch.float32),
}
