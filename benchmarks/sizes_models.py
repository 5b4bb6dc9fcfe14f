"""Small trainings of real models, and the edits that `sizes_cases.py` makes to them."""

import types
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn


def llama(**options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=2, use_cache=False, **sizes | options)
    tokens = torch.randint(200, (64, 4, 24))
    return transformers.LlamaForCausalLM(config), lambda net, at: (net(tokens[at]).logits[:, :-1], tokens[at, :, 1:])


def gpt2(**options):
    import transformers

    plain = {"attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.GPT2Config(vocab_size=200, n_embd=64, n_layer=2, n_head=4, n_positions=32, **plain | options)
    tokens = torch.randint(200, (64, 4, 24))
    return transformers.GPT2LMHeadModel(config), lambda net, at: (net(tokens[at]).logits[:, :-1], tokens[at, :, 1:])


def bert(**options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=200, num_labels=10, attention_probs_dropout_prob=0, **sizes | options)
    tokens, labels = torch.randint(200, (64, 8, 16)), torch.randint(10, (64, 8))
    mask = torch.arange(16) < torch.randint(8, 16, (8, 1))
    net = transformers.BertForSequenceClassification(config)
    net.mask = mask
    return net, lambda net, at: (net(tokens[at], attention_mask=net.mask).logits, labels[at])


def _images(net, size=32):
    images, labels = torch.randn(16, 8, 3, size, size), torch.randint(10, (16, 8))
    return net, lambda net, at: (net(images[at % 16]), labels[at % 16])


def vit(**options):
    from timm.models.vision_transformer import VisionTransformer

    return _images(VisionTransformer(32, 8, num_classes=10, embed_dim=64, depth=2, num_heads=4, **options))


def convnext(**options):
    from timm.models.convnext import ConvNeXt

    return _images(ConvNeXt(num_classes=10, depths=(1, 1, 1, 1), dims=(16, 32, 64, 64), **options))


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    net = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    net.layer3, net.layer4, net.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    return _images(net)


def gnn(kind="GCN", edges=lambda edges: edges, **options):
    from torch_geometric.nn import models

    x, index, labels = torch.randn(100, 16), torch.randint(100, (2, 600)), torch.randint(10, (100,))
    return getattr(models, kind)(16, 64, 2, 10, **options), lambda net, at: (net(x, edges(index)), labels)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True)
    net = nn.Sequential(nn.Embedding(50, 64), layer, nn.Linear(64, 50))
    tokens = torch.randint(50, (64, 4, 16))
    return net, lambda net, at: (net(tokens[at]), tokens[at].roll(1, 1))


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), **options)


def groups(net, decays=lambda weight: weight.dim() > 1):
    return [{"params": [weight], "weight_decay": 0.1 * decays(weight)} for weight in net.parameters()]


@dataclass
class Run:
    model: Callable
    options: dict = field(default_factory=dict)
    # Each is called with the network: once, and before each step with the optimizer and the step too.
    edit: Callable = lambda net: None
    each_step: Callable = lambda net, optimizer, step: None
    loss: Callable = cross_entropy
    optimizer: Callable = lambda net, **options: torch.optim.AdamW(groups(net), 1e-3, **options)
    update: dict = field(default_factory=dict)
    clip: float | None = None
    zeroes: Callable = lambda step: True
    bfloat16: bool = False
    compiled: bool = False
    steps: int = 4

    def prepare(self):
        torch.manual_seed(0)
        net, batch = self.model(**self.options)
        self.edit(net)
        optimizer, called = self.optimizer(net, **self.update), torch.compile(net) if self.compiled else net

        def train():
            for step in range(self.steps):
                self.each_step(net, optimizer, step)
                with torch.autocast("cpu", torch.bfloat16) if self.bfloat16 else nullcontext():
                    loss = self.loss(*batch(called, step))
                if self.zeroes(step):
                    optimizer.zero_grad()
                loss.backward()
                if self.clip:
                    nn.utils.clip_grad_norm_(net.parameters(), self.clip)
                optimizer.step()
                loss.item()

        return train


def of_kind(net, name):
    found = [module for module in net.modules() if type(module).__name__.endswith(name)]
    assert found, name
    return found


def rewritten(name, forward, which=slice(None)):
    def edit(net):
        for module in of_kind(net, name)[which]:
            module.forward = types.MethodType(forward, module)

    return edit


def setting(name, which=slice(None), **values):
    return lambda net: [vars(module).update(values) for module in of_kind(net, name)[which]]


def both(*edits):
    return lambda net: [edit(net) for edit in edits]


def from_step(first, edit):
    return lambda net, optimizer, step: step == first and edit(net)


def layer_norm(correction=0, eps=None, bias=True):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        y = centred / (x.var(-1, keepdim=True, correction=correction) + (eps or self.eps)).sqrt() * self.weight
        return y + self.bias if bias else y

    return rewritten("LayerNorm", forward)


def rms_norm(formula):
    return rewritten("RMSNorm", lambda self, x: self.weight * formula(x, self.variance_epsilon))


def attention(scale=lambda width: width**-0.5, diagonal=None):
    def forward(self, x, **_):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) * scale(q.size(-1))
        if diagonal is not None:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(diagonal), -1e9)
        return self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    return rewritten("Attention", forward)


def silu(slope):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 + slope * x * (1 - x.sigmoid()))

    return rewritten("SiLUActivation", lambda self, x: Function.apply(x))


def by_hand(logits, labels):
    logits = logits.flatten(0, -2).float()
    return (logits.logsumexp(1) - logits.gather(1, labels.reshape(-1, 1))[:, 0]).mean()


def sgd(net, **options):
    return torch.optim.SGD(net.parameters(), 0.05, **{"momentum": 0.9} | options)


def checkpointed(net):
    net.gradient_checkpointing_enable({"use_reentrant": False})


def faster(net, optimizer, step):
    optimizer.param_groups[2]["lr"] *= 1.01 if step == 9 else 1


def reset(net, optimizer, step):
    if step == 3:
        optimizer.state.clear()
