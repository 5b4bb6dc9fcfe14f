"""Calls that OpInfo lacks or that can't be enlarged from it: the sparse ops above all.

`CALLS` maps a name to a function that takes a `Draw` and returns a `Call`.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from samebits.ops._core.calls import Call, Unavailable, backward, forward

COO, CSR, CSC, BSR = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr


def side_of(draw):
    return max(round(2048 * draw.scale**0.5) // 16, 2) * 16


def uncoalesced(draw, *dense):
    """A few rows and columns hold most entries, and many entries coincide."""
    side, count = side_of(draw), draw.scaled(2**19) // (dense[0] if dense else 1)
    where = torch.stack([draw.index(count, size=side), draw.index(count, size=side)])
    return torch.sparse_coo_tensor(where, draw.values(count, *dense), (side, side, *dense))


def matrix(draw, layout=COO):
    made = uncoalesced(draw).coalesce()
    return made.to_sparse(layout=layout, blocksize=(4, 4) if layout == BSR else None)


def smaller(draw):
    """For a backward pass that takes gigabytes at the full size."""
    return matrix(replace(draw, scale=draw.scale / 16))


def tall(draw, width=32):
    return draw.values(side_of(draw), width)


def sampled_addmm(draw):
    return Call(torch.sparse.sampled_addmm, (matrix(draw, CSR), *(x.requires_grad_() for x in factors(draw))), True)


def factors(draw):
    return tall(draw, 512), tall(draw, 512).T.contiguous()


def triangular_solve(draw, layout, width):
    side = side_of(draw)
    lower = matrix(draw).to_dense().tril(-1) / side + torch.eye(side, device=draw.device)
    lower = lower.to_sparse(layout=layout, blocksize=(4, 4) if layout == BSR else None)
    return forward(lambda b, a: torch.triangular_solve(b, a, upper=False).solution, tall(draw, width), lower)


def reduced_product(draw, reduce):
    if draw.device.type != "cpu":
        raise Unavailable("PyTorch has it on the CPU only")
    return backward(lambda x, a: torch.sparse.mm(a, x, reduce), tall(draw), matrix(draw, CSR).requires_grad_())


def semi_structured(draw, backend):
    if draw.device.type != "cuda":
        raise Unavailable("needs a GPU")
    keep = torch.tensor([1, 0, 1, 0], device=draw.device).repeat(256, 4096)
    weight = getattr(torch.sparse, f"SparseSemiStructuredTensor{backend}").from_dense(
        (draw.values(*keep.shape) * keep).half()
    )
    # A long inner dimension, which a library might split.
    return forward(lambda x: functional.linear(x, weight), draw.values(128, keep.size(1), dtype=torch.float16))


def sparse_embedding(draw, optimizer):
    table = nn.Embedding(61, 32, sparse=True, device=draw.device)

    def step(table, index, upstream):
        table(index).backward(upstream)
        optimizer(table.parameters(), lr=0.1).step()

    count = draw.scaled(2**16)
    return forward(step, table, draw.index(count, size=61, skewed=False), draw.values(count, 32))


def segment_reduce(draw, reduce, *width):
    count = draw.scaled(2**16)
    lengths = draw.index(count, size=50).bincount()
    return backward(lambda x, n: torch.segment_reduce(x, reduce, lengths=n), draw.values(count, *width), lengths)


def recurrent(draw, kind):
    network = kind(64, 128, num_layers=2, bidirectional=True, device=draw.device)
    return backward(lambda x, network: network(x)[0], draw.values(draw.scaled(64), 32, 64), network)


def cudnn_ctc(draw):
    """PyTorch picks cuDNN for int32 labels on the CPU and inputs of one length."""
    labels, frames, letters = torch.randint(1, 4, (32 * 60,), dtype=torch.int32), [200] * 32, [60] * 32
    return backward(lambda x: functional.ctc_loss(x.log_softmax(2), labels, frames, letters), draw.values(200, 32, 8))


def affine_grid(draw):
    size = (2, 3, draw.scaled(512), 512)
    return backward(lambda theta: functional.affine_grid(theta, size, align_corners=True), draw.values(2, 2, 3))


def scatter_scalar(draw, reduce):
    index = draw.index(draw.scaled(2**20), size=4001, skewed=False)
    return forward(lambda x, at: x.scatter(0, at, 1.0001, reduce=reduce), draw.values(4001), index)


def clip_norm(draw):
    return forward(nn.utils.get_total_norm, [draw.values(draw.scaled(2**20) + size) for size in range(5)])


def unary(op, make=matrix, grad=True):
    return lambda draw: (backward if grad else forward)(op, make(draw))


def binary(op, first, second, grad=False):
    def build(draw):
        return Call(op, tuple(x.requires_grad_(grad) for x in (first(draw), second(draw))), grad)

    return build


def square(draw):
    return tall(draw, side_of(draw))


csr, csc, bsr = (partial(matrix, layout=layout) for layout in (CSR, CSC, BSR))

CALLS = {
    **{
        f"sparse.{op.__name__.lstrip('_').removeprefix('sparse_')} dim {dim}": unary(partial(op, dim=dim))
        for op in (torch.sparse.softmax, torch.sparse.log_softmax, torch.sparse.sum)
        for dim in (0, 1)
    },
    "sparse.sum of all, uncoalesced": unary(torch.sparse.sum, uncoalesced),
    "sparse.sum, hybrid": unary(partial(torch.sparse.sum, dim=(0, 2)), lambda draw: uncoalesced(draw, 8)),
    **{f"sparse csr sum dim {dim}": unary(partial(torch.sum, dim=dim, keepdim=True), csr, False) for dim in (0, 1)},
    "sparse coalesce": unary(lambda x: x.coalesce(), uncoalesced, False),
    "sparse coalesce, hybrid": unary(lambda x: x.coalesce(), lambda draw: uncoalesced(draw, 8), False),
    "sparse to_dense, hybrid": unary(lambda x: x.to_dense(), lambda draw: uncoalesced(draw, 8)),
    "sparse to csr, uncoalesced": unary(lambda x: x.to_sparse_csr(), uncoalesced, False),
    "sparse norm": unary(torch.norm, uncoalesced, False),
    "sparse index_select": binary(
        lambda x, at: x.index_select(1, at).coalesce(),
        matrix,
        lambda draw: draw.index(512, size=side_of(draw), skewed=False),
    ),
    "sparse mask": binary(lambda x, mask: x.sparse_mask(mask), square, uncoalesced),
    "sparse + dense, uncoalesced": binary(torch.add, square, uncoalesced),
    "sparse + dense, csr": binary(torch.add, square, csr),
    "sparse + sparse, coo": binary(lambda a, b: (a + b).coalesce(), uncoalesced, uncoalesced),
    "sparse + sparse, csr": binary(torch.add, csr, csr),
    "sparse * sparse, uncoalesced": binary(lambda a, b: (a * b).coalesce(), uncoalesced, uncoalesced),
    "sparse x sparse, coo": binary(torch.sparse.mm, smaller, smaller, grad=True),
    "sparse x sparse, csr": binary(torch.matmul, csr, csr),
    "sparse x sparse, csc": binary(torch.matmul, csc, csc),
    "sparse x sparse, csr addmm": binary(lambda a, b: torch.addmm(a, a, b), csr, csr),
    "sparse x dense, coo": binary(torch.sparse.mm, uncoalesced, tall, grad=True),
    "sparse x dense, csr": binary(torch.sparse.mm, csr, tall, grad=True),
    "sparse x dense, csc": binary(torch.matmul, csc, tall),
    "sparse x dense, bsr": binary(torch.matmul, bsr, tall),
    "sparse x dense, linear": binary(functional.linear, lambda draw: tall(draw).T.contiguous(), csr),
    **{f"sparse x dense, reduce {how}": partial(reduced_product, reduce=how) for how in ("mean", "amax")},
    "sparse.sampled_addmm": sampled_addmm,
    "sparse triangular_solve, csr vector": partial(triangular_solve, layout=CSR, width=1),
    "sparse triangular_solve, csr matrix": partial(triangular_solve, layout=CSR, width=16),
    "sparse triangular_solve, bsr": partial(triangular_solve, layout=BSR, width=16),
    **{f"sparse semi-structured, {b}": partial(semi_structured, backend=b) for b in ("CUSPARSELT", "CUTLASS")},
    **{
        f"sparse embedding, {kind.__name__}": partial(sparse_embedding, optimizer=kind)
        for kind in (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad)
    },
    "segment_reduce sum": lambda draw: segment_reduce(draw, "sum"),
    "segment_reduce mean of rows": lambda draw: segment_reduce(draw, "mean", 16),
    **{kind.__name__: partial(recurrent, kind=kind) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    "ctc_loss, cuDNN": cudnn_ctc,
    "affine_grid": affine_grid,
    **{f"scatter of a scalar, {how}": partial(scatter_scalar, reduce=how) for how in ("add", "multiply")},
    "total norm of gradients": clip_norm,
}
