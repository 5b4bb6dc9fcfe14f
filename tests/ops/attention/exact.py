"""Attention in float64, and inputs for it."""

from math import inf
from typing import NamedTuple

import torch


def scores(q, k, bias, causal, scale):
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    found = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        found = found.masked_fill(~bias, -inf) if bias.dtype == torch.bool else found + bias
    if causal:
        found = found.masked_fill(torch.ones(found.shape[2:], dtype=torch.bool, device=q.device).triu(1), -inf)
    return found


def exact(q, k, v, mask=None, causal=False, scale=None, kept=1):
    """`kept` is dropout's factor for each probability. A row with no key gives zeros."""
    found = scores(q, k, mask, causal, scale)
    empty = found.amax(-1, keepdim=True) == -inf
    chances = found.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return chances * kept @ v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)


def with_gradients(attend, q, k, v, upstream):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, upstream)


class Call(NamedTuple):
    samples: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    causal: bool = False
    mask: str | None = None
    layout: str = "heads first"
    scale: float | None = None
    value_width: int | None = None

    def draw(self, dtype, device):
        """Query, key, value, the output's gradient, and the mask."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        def heads(count, length, width):
            return {
                "heads first": lambda: normal(self.samples, count, length, width),
                "tokens first": lambda: normal(self.samples, length, count, width).transpose(1, 2),
                "packed": lambda: normal(self.samples, length, 3, count, width)[:, :, 1].transpose(1, 2),
                "expanded": lambda: normal(1, count, length, width).expand(self.samples, -1, -1, -1),
                "misaligned": lambda: normal(self.samples, count, length, width + 1)[..., 1:],
            }[self.layout]()

        def empty_rows():
            mask = normal(self.samples, 1, self.queries, self.keys) > 0
            mask[:, :, 1::7] = False
            # Whole blocks of keys are hidden too, as left padding hides them.
            mask[0, :, :, : self.keys // 2] = False
            return mask

        masks = {
            None: lambda: None,
            "shared": lambda: normal(self.queries, self.keys) > -1,
            "padding": lambda: normal(self.samples, 1, 1, self.keys) > -1,
            "bias": lambda: normal(1, self.heads, self.queries, self.keys),
            "lowest": lambda: (normal(self.samples, 1, self.queries, self.keys) > 1).to(dtype) * -3e38,
            "empty rows": empty_rows,
        }
        wide = self.value_width or self.width
        q, k = heads(self.heads, self.queries, self.width), heads(self.key_heads, self.keys, self.width)
        return q, k, heads(self.key_heads, self.keys, wide), heads(self.heads, self.queries, wide), masks[self.mask]()

    def options(self):
        return {"is_causal": self.causal, "scale": self.scale, "enable_gqa": self.heads != self.key_heads}

    def expected(self, q, k, v, upstream, mask, kept=1):
        wide = (x.double() for x in (q, k, v, upstream))
        return with_gradients(lambda *qkv: exact(*qkv, mask, self.causal, self.scale, kept), *wide)
