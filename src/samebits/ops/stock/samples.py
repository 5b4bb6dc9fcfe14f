"""Samples of ops that stay with PyTorch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Call, Unavailable, backward, forward
from samebits.ops._core.draws import BF16, Draw
from samebits.ops._core.samples import Sample, probed, timed
from samebits.ops.losses.samples import vocabulary
from samebits.ops.sequence.samples import conv_layer


def _convolution(draw: Draw, fn: Callable[..., object], *shape: int) -> Call:
    x = draw.values(*draw.planes(shape))
    return backward(fn, x, draw.values(shape[1], x.size(1), 3, 3), leaves=2)


def _down_and_up(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv_transpose2d(F.conv2d(x, weight, stride=2), weight)


def _table(draw: Draw, passes: Callable[..., Call], fn: Callable[[Tensor], object]) -> Call:
    return passes(fn, draw.values(draw.scaled(2048), 515))


def _elementwise(x: Tensor) -> object:
    return x * x.exp() + x.tanh(), F.gelu(x), F.dropout(x), torch.where(x > 0, x, x.sigmoid())


def _reductions(x: Tensor) -> object:
    sums = x.sum(), x.mean(0), x.var(1), x.logsumexp(0), x.round().argmax(0)
    return sums, x.softmax(1), F.layer_norm(x, x.shape[1:]), F.batch_norm(x, None, None, training=True)


def _sorts(x: Tensor) -> object:
    ties = x[:, :64].round()
    return tuple(ties.sort(dim=0, stable=True)), ties.flatten().argsort(stable=True), ties.unique(return_inverse=True)


def _all_gather(draw: Draw, ranks: int) -> Call:
    """Threads stand for ranks, over gloo on the loopback interface."""
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise Unavailable("needs torch.distributed with gloo")
    gloo, store = distributed.ProcessGroupGloo, distributed.HashStore()

    def join(rank: int) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timedelta(seconds=30)
        return gloo(store, rank, ranks, options)

    with ThreadPoolExecutor(ranks) as pool:
        groups = list(pool.map(join, range(ranks)))

    def all_gather(shards: Tensor) -> Tensor:
        received = shards.new_zeros(ranks, *shards.shape)
        for work in [group.allgather([list(received[rank])], [shards[rank]]) for rank, group in enumerate(groups)]:
            work.wait()
        return received

    return forward(all_gather, draw.values(ranks, draw.scaled(2**16)).cpu())


def _grow_quantized(draw: Draw) -> Call:
    x = draw.values(64).cpu()
    return forward(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).resize_(64 * 64).int_repr(), x)


SAMPLES: dict[str, list[Sample]] = {
    "convolution": [
        probed("down and up", _convolution, _down_and_up, 16, 16, 33, 33),
        timed("conv2d bwd", _convolution, partial(F.conv2d, padding=1), 32, 64, 56, 56),
        timed("causal depthwise conv1d bwd bf16", conv_layer, by_name=False),
    ],
    "elementwise": [probed("table", _table, backward, _elementwise)],
    "reduction": [
        probed("table", _table, backward, _reductions),
        timed("cross_entropy 8192x128k bf16 bwd", vocabulary, 8192, 128_000, BF16, by_name=False),
    ],
    "matmul": [probed("table", _table, backward, lambda x: (x.T @ x, x @ x[0]))],
    "sort": [probed("ties", _table, forward, _sorts)],
    "rank_indexed_collective": [probed("all_gather", _all_gather, 3)],
    "quantized_resize": [probed("grow", _grow_quantized)],
    "empty": [probed("table", _table, forward, torch.empty_like)],
}
