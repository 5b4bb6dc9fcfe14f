"""Scattered sums, the backward passes that end in them, and graph networks built on them."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samebits.tools.bench.workload import Builder, Case, Inputs, Law, bytes_of, needed, with_backward


def _rows(
    draw: Inputs, terms: int, rows: int, width: int, law: Law = "uniform", dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, tuple[int, int], int]:
    """Index, source, output shape and least bytes for adding `terms` rows into `rows`."""
    terms, rows = draw.scaled(terms), draw.scaled(rows)
    index, source = draw.index(terms, rows, law), draw.normal(terms, width, dtype=dtype)
    return index, source, (rows, width), bytes_of(index, source) + rows * width * dtype.itemsize


def _scalars(draw: Inputs, terms: int, slots: int, law: Law = "uniform") -> tuple[Tensor, Tensor, int, int]:
    index, source, (slots, _), least = _rows(draw, terms, slots, 1, law)
    return index, source.view(-1), slots, least


def index_add(
    draw: Inputs, terms: int, rows: int, width: int, law: Law = "uniform", dtype: torch.dtype = torch.float32
) -> Case:
    index, source, shape, least = _rows(draw, terms, rows, width, law, dtype)
    return Case(lambda: source.new_zeros(shape).index_add_(0, index, source), least)


def index_put(draw: Inputs) -> Case:
    index, source, shape, least = _rows(draw, 1_000_000, 50_000, 64, "zipf")
    return Case(lambda: source.new_zeros(shape).index_put_((index,), source, accumulate=True), least)


def index_reduce(draw: Inputs) -> Case:
    index, source, shape, least = _rows(draw, 500_000, 50_000, 64)
    return Case(lambda: source.new_zeros(shape).index_reduce_(0, index, source, "mean"), least)


def index_copy(draw: Inputs) -> Case:
    index, source, shape, _ = _rows(draw, 500_000, 50_000, 64)
    least = bytes_of(index) + 2 * bytes_of(source[: shape[0]])  # Only the row that wins a place has to be read.
    return Case(lambda: source.new_zeros(shape).index_copy_(0, index, source), least)


def scatter_add_expanded(draw: Inputs) -> Case:
    index, source, shape, least = _rows(draw, 2_000_000, 100_000, 128)
    index = index.unsqueeze(1).expand_as(source)
    return Case(lambda: source.new_zeros(shape).scatter_add_(0, index, source), least)


def scatter_reduce(draw: Inputs, reduce: str) -> Case:
    index, source, shape, least = _rows(draw, 500_000, 50_000, 64)
    index = index.unsqueeze(1).expand_as(source)
    source.div_(10).add_(1)  # Near 1, so that products stay in range.
    return Case(lambda: source.new_ones(shape).scatter_reduce_(0, index, source, reduce), least)


def scatter_add_1d(draw: Inputs, terms: int, slots: int, law: Law = "uniform") -> Case:
    index, source, slots, least = _scalars(draw, terms, slots, law)
    return Case(lambda: source.new_zeros(slots).scatter_add_(0, index, source), least)


def scatter_add_along_rows(draw: Inputs) -> Case:
    rows = draw.scaled(4096)
    index, source = draw.index(rows * 4096, 512).view(rows, 4096), draw.normal(rows, 4096)
    least = bytes_of(index, source) + rows * 512 * 4
    return Case(lambda: source.new_zeros(rows, 512).scatter_add_(1, index, source), least)


def scatter_duplicates(draw: Inputs) -> Case:
    index, source, slots, _ = _scalars(draw, 2**22, 2**16)
    least = bytes_of(index) + 2 * slots * 4  # Only the value that wins a slot has to be read.
    return Case(lambda: source.new_zeros(slots).scatter_(0, index, source), least)


def put(draw: Inputs) -> Case:
    index, source, slots, least = _scalars(draw, 2**22, 2**16)
    return Case(lambda: source.new_zeros(slots).put_(index, source, accumulate=True), least)


def coo_to_dense(draw: Inputs) -> Case:
    entries, side = draw.scaled(2**22), draw.scaled(512)
    where = draw.index(2 * entries, side).view(2, entries)
    matrix = torch.sparse_coo_tensor(where, draw.normal(entries), (side, side), check_invariants=False)
    return Case(matrix.to_dense, bytes_of(matrix) + side * side * 4)


def _lookup_bytes(index: Tensor, table: Tensor, upstream: Tensor) -> int:
    """Forward reads the rows in use and writes its result; backward reads `upstream` and writes a whole table."""
    return len(index.unique()) * bytes_of(table[0]) + 2 * bytes_of(index, upstream) + bytes_of(table)


def index_select(draw: Inputs) -> Case:
    index, upstream, shape, _ = _rows(draw, 2_000_000, 100_000, 128)
    table = draw.normal(*shape)
    call = with_backward(lambda x: x.index_select(0, index), table, upstream)
    return Case(call, _lookup_bytes(index, table, upstream))


def gather(draw: Inputs) -> Case:
    index, upstream, shape, _ = _rows(draw, 2_000_000, 100_000, 128)
    table = draw.normal(*shape)
    call = with_backward(lambda x: x.gather(0, index.unsqueeze(1).expand_as(upstream)), table, upstream)
    return Case(call, _lookup_bytes(index, table, upstream))


def embedding(draw: Inputs) -> Case:
    index, upstream, shape, _ = _rows(draw, 65_536, 50_000, 1024, "zipf")
    table = draw.normal(*shape)
    call = with_backward(lambda weight: functional.embedding(index, weight), table, upstream)
    return Case(call, _lookup_bytes(index, table, upstream))


def embedding_bag(draw: Inputs, mode: str = "sum") -> Case:
    bags, rows = draw.scaled(16_384), draw.scaled(50_000)
    index = draw.index(bags * 16, rows, "zipf").view(bags, 16)
    table, upstream = draw.normal(rows, 128), draw.normal(bags, 128)
    call = with_backward(lambda weight: functional.embedding_bag(index, weight, mode=mode), table, upstream)
    return Case(call, _lookup_bytes(index, table, upstream))


def compiled_message_passing(draw: Inputs) -> Case:
    edges, nodes = draw.scaled(2_000_000), draw.scaled(100_000)
    receivers, senders = draw.index(edges, nodes, "zipf"), draw.index(edges, nodes)
    features = draw.normal(nodes, 128).requires_grad_()

    def loss(x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, receivers, x[senders].relu()).square().sum()

    # Fully fused, each pass reads the edges and the features, and writes one array of that size.
    least = 2 * bytes_of(receivers, senders, features, features)
    return Case(lambda compiled: torch.autograd.grad(compiled(features), features), least, to_compile=loss)


def graph_network(
    draw: Inputs, model: str, law: Law = "uniform", nodes: int = 170_000, edges: int = 2_300_000, **options: int
) -> Case:
    kind = getattr(needed("torch_geometric").nn, model)
    nodes, edges = draw.scaled(nodes), draw.scaled(edges)
    network = kind(128, 256, num_layers=3, out_channels=40, **options).to(draw.device)
    weights = list(network.parameters())
    features, classes = draw.normal(nodes, 128), draw.index(nodes, 40)
    edge_index = torch.stack([draw.index(edges, nodes), draw.index(edges, nodes, law)])

    def step() -> object:
        torch.manual_seed(0)
        loss = functional.cross_entropy(network(features, edge_index), classes)
        return torch.autograd.grad(loss, weights, allow_unused=True)

    return Case(step)


_index_add_2m = partial(index_add, terms=2_000_000, rows=100_000)

WORKLOADS: dict[str, Builder] = {
    "compiled message passing zipf bwd": compiled_message_passing,
    "coo to_dense uncoalesced": coo_to_dense,
    "embedding bwd 64kx1024 zipf": embedding,
    "embedding_bag sum bwd": embedding_bag,
    "gather expanded bwd 2Mx128": gather,
    "index_add 10kx16->2.7k (small)": partial(index_add, terms=10_556, rows=2708, width=16),
    "index_add 2Mx128->100k": partial(_index_add_2m, width=128),
    "index_add 2Mx128->100k bf16": partial(_index_add_2m, width=128, dtype=torch.bfloat16),
    "index_add 2Mx128->100k zipf": partial(_index_add_2m, width=128, law="zipf"),
    "index_add 2Mx8->100k": partial(_index_add_2m, width=8),
    "index_add moe 64kx4096->8k bf16": partial(index_add, terms=65_536, rows=8192, width=4096, dtype=torch.bfloat16),
    "index_copy duplicates 500kx64": index_copy,
    "index_put accumulate zipf 1Mx64": index_put,
    "index_reduce mean": index_reduce,
    "index_select bwd 2Mx128": index_select,
    "put accumulate 4M": put,
    "pyg GAT 170k/2.3M": partial(graph_network, model="GAT", heads=4),
    "pyg GCN 170k/2.3M": partial(graph_network, model="GCN"),
    "pyg GCN 170k/2.3M zipf": partial(graph_network, model="GCN", law="zipf"),
    "pyg GCN cora-size": partial(graph_network, model="GCN", nodes=2708, edges=10_556),
    "pyg GraphSAGE 170k/2.3M": partial(graph_network, model="GraphSAGE"),
    "scatter duplicates 4M": scatter_duplicates,
    "scatter_add 1d 16M->1M": partial(scatter_add_1d, terms=2**24, slots=2**20),
    "scatter_add 1d 16M->1M zipf": partial(scatter_add_1d, terms=2**24, slots=2**20, law="zipf"),
    "scatter_add 1d 4M->1": partial(scatter_add_1d, terms=2**22, slots=1),
    "scatter_add 4096x4096 dim1": scatter_add_along_rows,
    "scatter_add expanded 2Mx128->100k": scatter_add_expanded,
    "scatter_reduce mean": partial(scatter_reduce, reduce="mean"),
    "scatter_reduce prod": partial(scatter_reduce, reduce="prod"),
}
