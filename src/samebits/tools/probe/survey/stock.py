"""A call for each entry that stays with PyTorch, or that has no deterministic kernel."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.ops.attention.ops import suits_cudnn
from samebits.tools.bench.workload import Inputs
from samebits.tools.probe.survey.call import Builder, Probe, Unavailable, backward, forward

_RANKS = 3


def _images(draw: Inputs) -> Tensor:
    return draw.normal(max(round(16 * draw.scale), 2), 16, 33, 33)


def _table(draw: Inputs) -> Tensor:
    return draw.normal(draw.scaled(2048), 515)


def _convolution(draw: Inputs) -> Probe:
    def convolve(x: Tensor, weight: Tensor) -> object:
        return functional.conv2d(x, weight, stride=2), functional.conv_transpose2d(x, weight)

    return backward(convolve, _images(draw), draw.normal(16, 16, 3, 3).requires_grad_())


def _heads(draw: Inputs) -> list[Tensor]:
    dtype = torch.float16 if draw.device.type == "cuda" else torch.float32
    return [draw.normal(1, 4, draw.scaled(2048), 64, dtype=dtype).requires_grad_() for _ in range(3)]


def _need_ampere(draw: Inputs) -> None:
    if draw.device.type != "cuda" or torch.cuda.get_device_capability(draw.device) < (8, 0):
        raise Unavailable("needs a GPU of compute capability 8.0 or more")


def _fast_attention(draw: Inputs) -> Probe:
    q, k, v = _heads(draw)
    if not suits_cudnn(q, k, v, None, True):
        raise Unavailable("needs a GPU of compute capability 9.0 or 10.0, and cuDNN 9.15.1 or later")
    return backward(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True), q, k, v)


def _attention(draw: Inputs) -> Probe:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> object:
        # Too few heads for cuDNN to be chosen.
        q, k, v = (x[:, :2] for x in (q, k, v))
        results = []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with sdpa_kernel([backend, SDPBackend.MATH]):
                results.append(functional.scaled_dot_product_attention(q, k, v))
        return results

    return backward(attend, *_heads(draw))


def _cudnn_attention(draw: Inputs) -> Probe:
    _need_ampere(draw)
    # The op itself, causal and oblong, which the public function never gives it under the mode.
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention

    def oblong(q: Tensor, k: Tensor, v: Tensor) -> object:
        return attend(q[:, :, : q.shape[2] // 2], k, v, None, True, 0.0, True)[0]

    return backward(oblong, *_heads(draw))._replace(cpu_control=False)


def _flex_attention(draw: Inputs) -> Probe:
    _need_ampere(draw)
    if find_spec("triton") is None:
        raise Unavailable("needs Triton")
    from torch.nn.attention.flex_attention import flex_attention

    def attend(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod=lambda score, _batch, _head, _query, key: score + bias[key])

    compiled, heads = torch.compile(attend, fullgraph=True, dynamic=False), _heads(draw)

    # Probe's own backward retains the graph, which compiled code may refuse.
    def gradient(bias: Tensor, upstream: Tensor, *qkv: Tensor) -> object:
        return torch.autograd.grad(compiled(bias, *qkv), bias, upstream)

    bias = draw.normal(heads[0].size(2)).requires_grad_()
    return Probe(gradient, (bias, torch.randn_like(heads[0]), *heads), cpu_control=False)


def _elementwise(x: Tensor) -> object:
    return x * x.exp() + x.tanh(), functional.gelu(x), functional.dropout(x), torch.where(x > 0, x, x.sigmoid())


def _reduction(x: Tensor) -> object:
    sums = x.sum(), x.mean(0), x.var(1), x.logsumexp(0), x.round().argmax(0)
    return (
        sums,
        x.softmax(1),
        functional.layer_norm(x, x.shape[1:]),
        functional.batch_norm(x, None, None, training=True),
    )


def _sort(x: Tensor) -> object:
    ties = x[:, :64].round()
    return tuple(ties.sort(dim=0, stable=True)), ties.flatten().argsort(stable=True), ties.unique(return_inverse=True)


def _unique_writes(x: Tensor) -> object:
    rows = x[:, 0].abs().long()
    return x.masked_scatter(x > 0, -x), x.masked_fill(x > 0, 1), x.index_fill(0, rows, 2), functional.one_hot(rows)


def _windows(x: Tensor) -> object:
    pooled = functional.max_pool2d(x, 3, 1), functional.avg_pool2d(x, 3, 2)
    return pooled, functional.unfold(x, 3, stride=2), functional.interpolate(x, scale_factor=1.5)


def _sparse_square(draw: Inputs) -> Probe:
    side = draw.scaled(1024)
    matrix = (draw.normal(side, side) - 1).relu()
    return forward(lambda coo: torch.sparse.mm(coo, coo), matrix.to_sparse())


def _collectives(draw: Inputs) -> Probe:
    """Threads stand for ranks, over gloo on the loopback interface."""
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise Unavailable("needs torch.distributed with gloo")
    gloo, store = distributed.ProcessGroupGloo, distributed.HashStore()

    def join(rank: int) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timedelta(seconds=30)
        return gloo(store, rank, _RANKS, options)

    with ThreadPoolExecutor(_RANKS) as pool:
        groups = list(pool.map(join, range(_RANKS)))

    def all_gather(shards: Tensor) -> Tensor:
        received = shards.new_zeros(_RANKS, *shards.shape)
        started = [group.allgather([list(received[rank])], [shards[rank]]) for rank, group in enumerate(groups)]
        for work in started:
            work.wait()
        return received

    return forward(all_gather, draw.normal(_RANKS, draw.scaled(2**16)).cpu())


def _quantized_resize(draw: Inputs) -> Probe:
    def grow(x: Tensor) -> Tensor:
        return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).resize_(64 * len(x)).int_repr()

    return forward(grow, draw.normal(64).cpu())


CALLS: dict[str, Builder] = {
    "convolution": _convolution,
    "cumsum": lambda draw: forward(lambda x: x.cumsum(0), draw.normal(draw.scaled(2**22) + 3)),
    "attention": _fast_attention,
    "attention_backward": _attention,
    "elementwise": lambda draw: backward(_elementwise, _table(draw)),
    "reduction": lambda draw: backward(_reduction, _table(draw)),
    "matmul": lambda draw: backward(lambda x: (x.T @ x, x @ x[0]), _table(draw)),
    "sort": lambda draw: forward(_sort, _table(draw)),
    "kthvalue": lambda draw: forward(lambda x: tuple(x.kthvalue(200, 1)), _table(draw).round()),
    "unique_index_write": lambda draw: forward(_unique_writes, _table(draw)),
    "window_backward": lambda draw: backward(_windows, _images(draw)),
    "sparse_sparse_mm": _sparse_square,
    "rank_indexed_collective": _collectives,
    "cudnn_attention_backward": _cudnn_attention,
    "quantized_resize": _quantized_resize,
    "flex_attention_captured_backward": _flex_attention,
    "empty": lambda draw: forward(torch.empty_like, _table(draw)),
}
