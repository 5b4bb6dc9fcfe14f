"""Graph networks from PyTorch Geometric, on another graph each step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samebits.ops._core.calls import needed
from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary.program import LONG_CYCLE, Batch, Program, batch_size, classes, sizes, training

WIDTH = 128


def _graphs(draw: Draw, nodes: int, edges: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Features and edges."""
    for n, e in zip(sizes(draw.scaled(nodes), LONG_CYCLE), sizes(draw.scaled(edges), LONG_CYCLE), strict=True):
        yield draw.values(n, WIDTH), classes(draw, 2, e, of=n)


def molecules(draw: Draw, model: str, **options: Any) -> Program:
    """Classifies mini-batches of 128 small graphs."""
    pyg, count = needed("torch_geometric"), batch_size(draw, 128)
    batches = []
    for x, (source, offset) in _graphs(draw, 3300, 7300):
        source = source.sort().values
        edges = torch.stack([source, (source + 1 + offset % 8) % len(x)])
        graph = torch.arange(len(x), device=draw.device) * count // len(x)
        batches.append((x, edges, graph, classes(draw, count, of=10)))
    if model == "PNA":
        options |= {"aggregators": ["mean", "min", "max", "std"], "deg": batches[0][1][1].cpu().bincount().bincount()}
        options |= {"scalers": ["identity", "amplification", "attenuation"]}
    body, head = getattr(pyg.nn, model)(WIDTH, WIDTH, num_layers=4, **options), nn.Linear(WIDTH, 10)

    def loss(x: Tensor, edges: Tensor, graph: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(head(pyg.nn.global_mean_pool(body(x, edges), graph, count)), labels)

    return training(draw, nn.ModuleList([body, head]), loss, batches)


def node_classes(draw: Draw, model: str, nodes: int, edges: int, compiled: bool = False) -> Program:
    network = getattr(needed("torch_geometric").nn, model)(WIDTH, WIDTH, num_layers=3, out_channels=40)
    batches = [(x, pairs, classes(draw, len(x), of=40)) for x, pairs in _graphs(draw, nodes, edges)]
    program = training(draw, network, lambda x, pairs, labels: F.cross_entropy(network(x, pairs), labels), batches)
    return replace(program, compiled=compiled)


def link_prediction(draw: Draw) -> Program:
    network = needed("torch_geometric").nn.GCN(WIDTH, WIDTH, num_layers=2, out_channels=64)

    def loss(x: Tensor, edges: Tensor) -> Tensor:
        z = network(x, edges)
        real, drawn = ((z[a] * z[b]).sum(1) for a, b in (edges, torch.randint_like(edges, len(x))))
        return -(F.logsigmoid(real) + F.logsigmoid(-drawn)).mean()

    return training(draw, network, loss, _graphs(draw, 10_000, 60_000))


def heterogeneous(draw: Draw) -> Program:
    """Classifies papers from their citations and their authors, some of which have very many edges."""
    pyg = needed("torch_geometric").nn
    relations = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "by", "author")]
    layers = nn.ModuleList(pyg.HeteroConv({each: pyg.SAGEConv(WIDTH, WIDTH) for each in relations}) for _ in range(2))
    head = nn.Linear(WIDTH, 40)

    def batch(papers: int) -> Batch:
        counts = {"paper": papers, "author": papers * 2 // 3}
        edges = {
            (a, name, b): torch.stack([draw.index(4 * papers, size=counts[a]), classes(draw, 4 * papers, of=counts[b])])
            for a, name, b in relations
        }
        return {kind: draw.values(n, WIDTH) for kind, n in counts.items()}, edges, classes(draw, papers, of=40)

    def loss(x: dict[str, Tensor], edges: dict[tuple[str, str, str], Tensor], labels: Tensor) -> Tensor:
        for layer in layers:
            x = {kind: features.relu() for kind, features in layer(x, edges).items()}
        return F.cross_entropy(head(x["paper"]), labels)

    return training(draw, nn.ModuleList([layers, head]), loss, map(batch, sizes(draw.scaled(12_000), LONG_CYCLE)))
