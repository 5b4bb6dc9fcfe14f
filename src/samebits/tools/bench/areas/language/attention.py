"""Causal `scaled_dot_product_attention` in bfloat16, forward and backward."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of


def causal(draw: Inputs, backend: SDPBackend | None, samples: int = 4, heads: int = 16, length: int = 4096) -> Case:
    *inputs, upstream = (draw.normal(samples, heads, draw.scaled(length), 128, dtype=torch.bfloat16) for _ in range(4))
    query, key, value = (x.requires_grad_() for x in inputs)

    def call() -> object:
        # The CPU has none of these backends.
        with sdpa_kernel(backend) if backend is not None and query.is_cuda else nullcontext():
            out = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return torch.autograd.grad(out, inputs, upstream)

    return Case(call, 8 * bytes_of(query))


WORKLOADS: dict[str, Builder] = {
    "sdpa auto causal 1x8x16384x128 bwd": partial(causal, backend=None, samples=1, heads=8, length=16384),
    "sdpa auto causal 4x16x4096x128 bwd": partial(causal, backend=None),
    "sdpa cudnn bwd": partial(causal, backend=SDPBackend.CUDNN_ATTENTION),
    "sdpa efficient bwd": partial(causal, backend=SDPBackend.EFFICIENT_ATTENTION),
    "sdpa flash bwd": partial(causal, backend=SDPBackend.FLASH_ATTENTION),
}
