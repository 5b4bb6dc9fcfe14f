"""One sequence's attention, and other calls that must give its queries the same bits."""

from dataclasses import dataclass
from math import inf

import torch
from torch.nn import functional as F


def attend(*args, **options):
    return F.scaled_dot_product_attention(*args, **options, enable_gqa=True)


def exact(query, key, value, mask=None, causal=False, scale=None):
    """In float64, and without PyTorch's attention."""
    query, key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -inf) if mask.dtype == torch.bool else mask.double())
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -inf)
    empty = (scores == -inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ value


@dataclass
class Sequence:
    device: str
    dtype: torch.dtype
    length: int
    heads: int = 4
    key_heads: int = 2
    width: int = 16
    value_width: int = 0
    window: int = 0
    sinks: int = 0
    causal: bool = True
    biased: bool = False

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.length)
        self.query = self.draw(1, self.heads, self.length, self.width)
        self.key = self.draw(1, self.key_heads, self.length, self.width)
        self.value = self.draw(1, self.key_heads, self.length, self.value_width or self.width)
        self.inputs = self.query, self.key, self.value
        places = torch.arange(self.length, device=self.device)
        ahead = places - places[:, None]
        self.visible = ((ahead <= 0) | (not self.causal)) & (
            (ahead.abs() < (self.window or inf)) | (places < self.sinks)
        )
        self.bias = self.draw(1, self.heads, self.length, self.length) if self.biased else None

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def mask(self, visible=None, bias=None, fill=None):
        visible, bias = self.visible if visible is None else visible, self.bias if bias is None else bias
        if bias is None and fill is None:
            return visible
        return torch.where(visible, self.draw(1) * 0 if bias is None else bias, -inf if fill is None else fill)

    def whole(self):
        return attend(*self.inputs, self.mask())

    def surrounded(self, before, after, fill=None, filler=None, packed=False):
        """Between padding, or between two other sequences."""
        own, total = slice(before, before + self.length), before + self.length + after
        inputs = [self.draw(*x.shape[:2], total, x.shape[3]) * (1 if filler is None else filler) for x in self.inputs]
        for whole, x in zip(inputs, self.inputs, strict=True):
            whole[:, :, own] = x
        others = (torch.ones(n, n, dtype=torch.bool, device=self.device).tril() & packed for n in (before, after))
        visible = torch.block_diag(next(others), self.visible, next(others))
        bias = None if self.bias is None else F.pad(self.bias, (before, after, before, after))
        return attend(*inputs, self.mask(visible, bias, fill))[:, :, own]

    def cached(self, start, stop, cache):
        """Queries from `start` to `stop` of a causal sequence."""
        keys = torch.arange(self.length if cache == "static" else stop, device=self.device)
        if cache == "sliding" and self.window:
            keys = keys[(keys > start - self.window) | (keys < self.sinks)]
        mask = self.mask()[..., start:stop, keys]
        mask = None if mask.dtype == torch.bool and mask.all() else mask
        return attend(self.query[:, :, start:stop], self.key[:, :, keys], self.value[:, :, keys], mask)

    def interrupted(self, start=0, fill=None, filler=1):
        """Queries from `start` on, with padding in three places, as right padding and later turns leave it."""
        n, places = self.length, torch.arange(self.length, device=self.device)
        own = places + 2 + 5 * (places >= n // 3) + 35 * (places >= n - 2)
        inputs = [self.draw(*x.shape[:2], n + 42, x.shape[3]) * filler for x in self.inputs]
        for whole, x in zip(inputs, self.inputs, strict=True):
            whole[:, :, own] = x
        # Padding sees what the token before it sees.
        tokens = (torch.searchsorted(own, torch.arange(n + 42, device=self.device), right=True) - 1).clamp(min=0)
        visible = self.visible[tokens][:, tokens] & (own[tokens] == torch.arange(n + 42, device=self.device))
        mask = self.mask(visible, None if self.bias is None else self.bias[:, :, tokens][..., tokens], fill)
        wanted = own[start:]
        rows = slice(int(wanted[0]), int(wanted[-1]) + 1)
        return attend(inputs[0][:, :, rows], *inputs[1:], mask[..., rows, :])[:, :, wanted - wanted[0]]

    def in_a_tree(self, start):
        """Queries from `start` on, each after a sibling on another branch, as in speculative decoding."""
        places = torch.arange(self.length, device=self.device)
        tokens = torch.cat([places[:start], places[start:].repeat_interleave(2)])
        other = F.pad(tokens[:-1] == tokens[1:], (0, 1))
        inputs = [x[:, :, tokens] + other[:, None] * self.draw(len(tokens), 1) for x in self.inputs]
        visible = self.visible[tokens][:, tokens] & (other[:, None] == other).logical_or(tokens < start)
        mask = self.mask(visible, None if self.bias is None else self.bias[:, :, tokens][..., tokens])
        return attend(inputs[0][:, :, start:], *inputs[1:], mask[..., start:, :])[:, :, 1::2]

    def in_company(self):
        others = [torch.cat([self.draw(*x.shape), x, self.draw(*x.shape)]) for x in self.inputs]
        return attend(*others, self.mask())[1:2]

    def arrangements(self):
        """Names, calls, and the queries that each gives."""
        n, group, lowest = self.length, self.heads // self.key_heads, torch.finfo(self.dtype).min
        calls = {
            "in a batch": self.in_company,
            "padded": lambda: self.surrounded(5, 70),
            "padded with finfo.min": lambda: self.surrounded(67, 0, lowest, 1000),
            "padded with -10000": lambda: self.surrounded(3, 2, -10000),
            "padded with NaN": lambda: self.surrounded(1, 2, -inf, torch.nan),
            "packed": lambda: self.surrounded(21, 9, packed=True),
            "packed with infinities": lambda: self.surrounded(2, 1, filler=inf, packed=True),
            "holes": self.interrupted,
            "holes of finfo.min": lambda: self.interrupted(fill=lowest, filler=1000),
            "holes of NaN": lambda: self.interrupted(fill=-inf, filler=torch.nan),
            "repeated keys": lambda: attend(
                self.query, *(x.repeat_interleave(group, 1) for x in self.inputs[1:]), self.mask()
            ),
            "transposed": lambda: attend(*(x.mT.contiguous().mT for x in (*self.inputs, self.mask()))),
            "unaligned": lambda: attend(*(F.pad(x, (1, 2))[..., 1:-2] for x in (*self.inputs, self.mask()))),
            "with gradients": lambda: attend(*(x.clone().requires_grad_() for x in self.inputs), self.mask()),
        }
        if not (self.window or self.biased):
            calls["no mask"] = lambda: attend(*self.inputs, is_causal=self.causal)
        found = [(name, call, slice(None)) for name, call in calls.items()]
        last, turn = slice(n - 1, n), slice(max(0, n - 7), n)
        found += [
            ("after right padding", lambda: self.interrupted(last.start), last),
            ("a later turn", lambda: self.interrupted(turn.start), turn),
            ("a later turn with -10000", lambda: self.interrupted(turn.start, fill=-10000), turn),
            ("a tree", lambda: self.in_a_tree(turn.start), turn),
        ]
        for cache in ("dynamic", "static", "sliding") if self.causal else ():
            for cut in (0, 1), (n // 2, n // 2 + 1), (n - 1, n), (n // 3, n - 2):
                found.append((f"{cache} cache {cut}", lambda a=(*cut, cache): self.cached(*a), slice(*cut)))
        return found
