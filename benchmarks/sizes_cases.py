"""Harmless rewrites and subtle bugs in real models, for `sizes.py`. Each case is a change to a `Run`."""

import math

import torch
import torch.nn.functional as F
from sizes_models import (
    attention,
    bert,
    by_hand,
    checkpointed,
    convnext,
    cross_entropy,
    encoder,
    faster,
    from_step,
    gnn,
    gpt2,
    groups,
    layer_norm,
    llama,
    reset,
    resnet,
    rewritten,
    rms_norm,
    setting,
    sgd,
    silu,
    vit,
)
from torch import nn

EAGER = {"options": {"attn_implementation": "eager"}}
DIVIDED = {"edit": rms_norm(lambda x, eps: x / (x.square().mean(-1, keepdim=True) + eps).sqrt())}
GELU = rewritten("GELU", lambda self, x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))))
TANH = rewritten("GELU", lambda self, x: F.gelu(x, approximate="tanh"))
HALF, LONG = {"bfloat16": True}, {"steps": 12}
FLIPPED = {"edges": lambda edges: edges.flip(1)}

# Name: the model, what both runs share, and what the second changes. A bug may name where it lies, too.
HARMLESS = {
    "Llama: eager attention": (llama, {}, EAGER),
    "Llama: RMSNorm divides": (llama, {}, DIVIDED),
    "Llama: RMSNorm divides, 40 steps": (llama, {"steps": 40}, DIVIDED),
    "Llama: F.rms_norm": (llama, {}, {"edit": rms_norm(lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps))}),
    "Llama: SiLU with its own backward": (llama, {}, {"edit": silu(1)}),
    "Llama: fused AdamW": (llama, {}, {"update": {"fused": True}}),
    "Llama: foreach AdamW and eager attention": (llama, {"clip": 1.0}, EAGER | {"update": {"foreach": True}}),
    "Llama: checkpointing and eager attention": (llama, {}, EAGER | {"edit": checkpointed}),
    "Llama: bfloat16 autocast": (llama, {}, HALF),
    "Llama: eager attention, in bfloat16": (llama, HALF, EAGER),
    "GPT-2: fused GELU": (gpt2, {}, {"options": {"activation_function": "gelu_pytorch_tanh"}}),
    "GPT-2: cross entropy by hand": (gpt2, {}, {"loss": by_hand}),
    "GPT-2: eager attention": (gpt2, {}, EAGER),
    "BERT: eager attention with padding": (bert, {}, EAGER),
    "BERT: LayerNorm by hand": (bert, {}, {"edit": layer_norm()}),
    "BERT: fused AdamW": (bert, {}, {"update": {"fused": True}}),
    "ViT: attention by einsum": (vit, {}, {"edit": attention()}),
    "ViT: GELU by hand": (vit, {}, {"edit": GELU}),
    "ViT: bfloat16 autocast": (vit, {}, HALF),
    "ConvNeXt: GELU by hand": (convnext, {}, {"edit": GELU}),
    "ResNet: channels last": (
        resnet,
        {"optimizer": sgd},
        {"edit": lambda net: net.to(memory_format=torch.channels_last)},
    ),
    "ResNet: pooling as a sum, 12 steps": (
        resnet,
        LONG,
        {"edit": rewritten("AvgPool2d", lambda _, x: (x / 3).sum((2, 3)) * (3 / 16))},
    ),
    "GCN: edges in another order": (gnn, {}, {"options": FLIPPED}),
    "GCN: cross entropy by hand": (gnn, {}, {"loss": by_hand}),
    "Encoder: LayerNorm by hand": (encoder, {}, {"edit": layer_norm()}),
    "Encoder: compiled": (encoder, {}, {"compiled": True}),
}
BUGS = {
    "BERT: LayerNorm by hand, unbiased variance": (bert, {}, {"edit": layer_norm(1)}, "LayerNorm"),
    "BERT: LayerNorm by hand, another epsilon": (bert, {}, {"edit": layer_norm(eps=1e-11)}, "LayerNorm"),
    "BERT: padding mask off by one": (
        bert,
        {},
        {"edit": lambda net: setattr(net, "mask", net.mask | net.mask.roll(1, 1))},
        "",
    ),
    "GPT-2: epsilon 1e-6 in the last norm, after eager attention": (
        gpt2,
        {},
        EAGER | {"edit": setting("LayerNorm", slice(-1, None), eps=1e-6)},
        "ln_f",
    ),
    "GPT-2: attention without its scale": (gpt2, {}, {"options": {"scale_attn_weights": False}}, "h.0.attn"),
    "GPT-2: exact GELU": (gpt2, {}, {"options": {"activation_function": "gelu"}}, "h.0.mlp.act"),
    "GPT-2: dropout 0.11": (gpt2, {}, {"options": {"resid_pdrop": 0.11}}, "dropout"),
    "GPT-2: label smoothing 0.001": (gpt2, {}, {"loss": lambda *args: cross_entropy(*args, label_smoothing=1e-3)}, ""),
    "Llama: weight decay on the norms too": (
        llama,
        {},
        {"optimizer": lambda net: torch.optim.AdamW(groups(net, lambda _: True), 1e-3)},
        "",
    ),
    "Llama: Adam's epsilon 1e-7, after eager attention": (llama, {}, EAGER | {"update": {"eps": 1e-7}}, ""),
    "Llama: beta2 0.99 in fused AdamW": (llama, {}, {"update": {"fused": True, "betas": (0.9, 0.99)}}, ""),
    "Llama: SiLU's backward 1% off": (llama, {}, {"edit": silu(0.99)}, "act_fn"),
    "Llama: one rate 1% up at step 9, after rounding": (llama, LONG, DIVIDED | {"each_step": faster}, ""),
    "Llama: a scale 1% off from step 9, after rounding": (
        llama,
        LONG,
        DIVIDED | {"each_step": from_step(9, setting("Attention", slice(1, 2), scaling=0.2525))},
        "layers.1.self_attn",
    ),
    "Llama: gradients not zeroed at step 2, after rounding": (
        llama,
        {},
        DIVIDED | {"zeroes": lambda step: step != 2},
        "",
    ),
    "Llama: another epsilon, in bfloat16": (
        llama,
        HALF,
        {"edit": setting("RMSNorm", variance_epsilon=1e-5)},
        "input_layernorm",
    ),
    "Llama: bfloat16 and a scale 1% off": (
        llama,
        {},
        HALF | {"edit": setting("Attention", scaling=0.2525)},
        "layers.0.self_attn",
    ),
    "ViT: causal mask off by one": (
        vit,
        {"edit": attention(diagonal=1)},
        {"edit": attention(diagonal=2)},
        "blocks.0.attn",
    ),
    "ViT: attention by einsum, scaled by width - 1": (
        vit,
        {},
        {"edit": attention(lambda width: (width - 1) ** -0.5)},
        "blocks.0.attn",
    ),
    "ViT: the same, in bfloat16": (vit, HALF, {"edit": attention(lambda width: (width - 1) ** -0.5)}, "blocks.0.attn"),
    "ViT: LayerNorm by hand without its bias": (vit, {}, {"edit": layer_norm(bias=False)}, ""),
    "ConvNeXt: tanh GELU under a layer scale of 1e-6": (convnext, {"edit": GELU}, {"edit": TANH}, "act"),
    "ResNet: batch norm's momentum 0.11": (
        resnet,
        {},
        {"edit": setting("BatchNorm2d", slice(2, 3), momentum=0.11)},
        "layer1.0.bn2",
    ),
    "ResNet: Nesterov momentum": (resnet, {"optimizer": sgd}, {"update": {"nesterov": True}}, ""),
    "GCN: one edge dropped": (gnn, {}, {"options": {"edges": lambda edges: edges[:, 1:]}}, ""),
    "GAT: another slope": (
        gnn,
        {"options": {"kind": "GAT"}},
        {"options": {"kind": "GAT", "negative_slope": 0.19}},
        "convs.0",
    ),
    "Encoder: optimizer's state lost at step 3, after rounding": (
        encoder,
        {},
        {"edit": layer_norm(), "each_step": reset},
        "",
    ),
    "Llama: RMSNorm's variance detached": (
        llama,
        {},
        {"edit": rms_norm(lambda x, eps: x * (x.detach().pow(2).mean(-1, keepdim=True) + eps).rsqrt())},
        "norm",
    ),
    "Llama: epsilon outside the root": (
        llama,
        {},
        {"edit": rms_norm(lambda x, eps: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + eps))},
        "input_layernorm",
    ),
    "Llama: rotary frequencies 0.1% off": (
        llama,
        {},
        {"edit": lambda net: net.model.rotary_emb.inv_freq.mul_(1.001)},
        "rotary_emb",
    ),
    "Llama: clipping to 1.001, after rounding": (llama, {"clip": 1.0}, DIVIDED | {"clip": 1.001}, ""),
    "Llama: Adam for AdamW, in bfloat16": (
        llama,
        HALF,
        {"optimizer": lambda net: torch.optim.Adam(groups(net), 1e-3)},
        "",
    ),
    "Llama: SiLU's backward 1% off, in bfloat16": (llama, HALF, {"edit": silu(0.99)}, "act_fn"),
    "GPT-2: AMSGrad, after eager attention": (gpt2, {}, EAGER | {"update": {"amsgrad": True}}, ""),
    "GPT-2: one class ignored by the loss": (
        gpt2,
        {},
        {"loss": lambda *args: cross_entropy(*args, ignore_index=7)},
        "",
    ),
    "GPT-2: the loss divided by n + 1": (
        gpt2,
        {},
        {"loss": lambda *args: cross_entropy(*args, reduction="sum") / 93},
        "",
    ),
    "GPT-2: in eval mode from step 2": (gpt2, {}, {"each_step": from_step(2, nn.Module.eval)}, ""),
    "BERT: a bias frozen from step 2, after rounding": (
        bert,
        {},
        EAGER | {"each_step": from_step(2, lambda net: net.classifier.bias.requires_grad_(False))},
        "",
    ),
    "ViT: quick GELU from step 3, in bfloat16": (
        vit,
        HALF,
        {"each_step": from_step(3, rewritten("GELU", lambda _, x: x * (1.702 * x).sigmoid()))},
        "act",
    ),
    "ViT: GELU capped at 2": (vit, {}, {"edit": rewritten("GELU", lambda _, x: F.gelu(x).clamp(max=2))}, "act"),
    "ResNet: dampened momentum, channels last": (
        resnet,
        {"optimizer": sgd},
        {"edit": lambda net: net.to(memory_format=torch.channels_last), "update": {"dampening": 0.001}},
        "",
    ),
    "ResNet: one batch norm frozen from step 2": (
        resnet,
        {},
        {"each_step": from_step(2, lambda net: net.layer2[0].bn1.eval())},
        "layer2.0.bn1",
    ),
    "ResNet: padding by reflection": (
        resnet,
        {},
        {"edit": setting("Conv2d", slice(2, 3), padding_mode="reflect")},
        "layer1.0.conv2",
    ),
    "GCN: edges reversed": (gnn, {}, {"options": {"edges": lambda edges: edges.flip(0)}}, ""),
}
