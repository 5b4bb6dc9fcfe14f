"""A small training whose parts can be rewritten one by one."""

import torch
import torch.nn.functional as F
from torch import nn

import samebits


class Part(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict(weights)

    def forward(self, x, step):
        return self.function(x, step, **self.weights)


def fused_norm(x, step, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def norm_by_hand(x, step, weight, bias, eps=1e-5, correction=0):
    spread = (x.var(-1, keepdim=True, correction=correction) + eps).sqrt()  # variance
    return (x - x.mean(-1, keepdim=True)) / spread * weight + bias


class Net(nn.Module):
    def __init__(self, scale, norm, act):
        super().__init__()
        self.first, self.last = nn.Linear(24, 32), nn.Linear(32, 10)
        self.scale, self.act = Part(scale), Part(act)
        self.norm = Part(norm, weight=torch.ones(32), bias=torch.zeros(32))

    def forward(self, x, step):
        return self.last(self.act(self.norm(self.scale(self.first(x), step), step), step))


def trained(
    path,
    scale=lambda x, step: x / 3**0.5,
    norm=fused_norm,
    act=lambda x, step: F.gelu(x),
    loss=F.cross_entropy,
    optimizer=lambda net: torch.optim.AdamW(net.parameters(), 1e-2),
    after=lambda net, loss, step: loss.item(),
    data=lambda x, labels: (x, labels),
    wrap=lambda net: net,
    steps=4,
    bfloat16=False,
    dtype=torch.float32,
    **options,
):
    torch.manual_seed(0)
    net = Net(scale, norm, act).to(dtype)
    batches = [data(torch.randn(16, 24, dtype=dtype), torch.randint(10, (16,))) for _ in range(4)]
    update, model = optimizer(net), wrap(net)
    with samebits.record(path, **options):
        for step in range(steps):
            x, labels = batches[step % 4]
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                value = loss(model(x, step), labels)
            update.zero_grad(), value.backward()
            update.step()
            after(net, value, step)
    return path
