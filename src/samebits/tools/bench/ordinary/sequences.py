"""Text and speech models from transformers, on batches padded to another length each step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import needed
from samebits.ops._core.draws import Draw
from samebits.tools.bench.models import language_model
from samebits.tools.bench.ordinary.program import (
    SHORT_CYCLE,
    Program,
    batch_size,
    classes,
    is_tiny,
    padding_mask,
    sizes,
    training,
)

_TINY = {"vocab_size": 128, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


def _model(draw: Draw, name: str, tiny: dict[str, Any], **options: Any) -> Any:
    kind = getattr(needed("transformers"), name)
    config = kind.config_class(**(options | _TINY | tiny if is_tiny(draw) else options))
    with draw.device:
        return kind(config)


def _texts(draw: Draw, network: Any, rows: int, length: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tokens, their attention mask, and the tokens as labels."""
    rows = batch_size(draw, rows)
    for longest in sizes(length // 8 if is_tiny(draw) else length, SHORT_CYCLE):
        tokens, mask = draw.index(rows, longest, size=network.config.vocab_size), padding_mask(draw, rows, longest)
        yield tokens * mask, mask.long(), tokens.masked_fill(~mask, -100)


def bert(draw: Draw) -> Program:
    network = _model(draw, "BertForSequenceClassification", {"intermediate_size": 32}, num_hidden_layers=4)
    batches = [(tokens, mask, classes(draw, len(mask), of=2)) for tokens, mask, _ in _texts(draw, network, 32, 128)]
    return _fine_tuning(draw, network, batches, amp=True)


def gpt2(draw: Draw) -> Program:
    network = _model(draw, "GPT2LMHeadModel", {"bos_token_id": 0, "eos_token_id": 0}, n_layer=4, use_cache=False)
    return _fine_tuning(draw, network, list(_texts(draw, network, 8, 512)), amp=True)


def t5(draw: Draw) -> Program:
    options = {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0, "use_cache": False}
    network = _model(draw, "T5ForConditionalGeneration", {"d_ff": 32}, **options)
    pairs = zip(_texts(draw, network, 16, 200), _texts(draw, network, 16, 50), strict=True)
    return _fine_tuning(draw, network, [(tokens, mask, labels) for (tokens, mask, _), (_, _, labels) in pairs])


def wav2vec2(draw: Draw) -> Program:
    tiny = {"intermediate_size": 32, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 8}
    network = _model(draw, "Wav2Vec2ForCTC", tiny, num_hidden_layers=4, layerdrop=0.0, ctc_loss_reduction="mean")
    rows, batches = batch_size(draw, 8), []
    for samples in sizes(8000 if is_tiny(draw) else 80_000, SHORT_CYCLE):
        letters = samples // 1300
        text = (1 + classes(draw, rows, letters, of=31)).masked_fill(~padding_mask(draw, rows, letters), -100)
        batches.append((draw.values(rows, samples), None, text))
    return _fine_tuning(draw, network, batches)


def _fine_tuning(draw: Draw, network: Any, batches: list[Any], amp: bool = False) -> Program:
    return training(draw, network, lambda x, mask, y: network(x, attention_mask=mask, labels=y).loss, batches, amp)


def llama_generate(draw: Draw) -> Program:
    dtype = torch.bfloat16 if draw.device.type == "cuda" else torch.float32
    network = language_model("llama", draw.device, is_tiny(draw), dtype).eval()
    options = {"do_sample": True, "top_p": 0.9, "min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
    # Of nearly one length, so that cuDNN has few sizes of attention to plan.
    prompts = [draw.index(batch_size(draw, 8), length, size=network.config.vocab_size) for length in (33, 31, 34)]
    batches = [(tokens, torch.ones_like(tokens)) for tokens in prompts]
    return Program(lambda tokens, mask: [network.generate(tokens, attention_mask=mask, **options)], batches)
