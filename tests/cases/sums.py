"""Scatters, embeddings and sparse products."""

import torch

from tests.cases.base import BF16, C64, F16, F32, F64, aten, case


@case("rows", "index_add/segment", terms=3000, size=21, width=24)
@case("rows bf16", "index_add/segment", sample=True, terms=2000, size=9, width=300, dtype=BF16)
@case("rows f16 special", "index_add/segment", terms=700, size=30, width=17, dtype=F16, special=300)
@case("rows f64 alpha", "index_add/segment", sample=True, terms=2000, size=9, width=3, dtype=F64, alpha=0.3)
@case("rows complex alpha", "index_add/segment", terms=900, size=5, width=16, dtype=C64, alpha=0.5 - 3j)
@case("rows int8", "index_add/segment", terms=900, size=5, width=2, dtype=torch.int8, alpha=2)
@case("rows bool", "index_add/small", terms=60, size=40, width=2, dtype=torch.bool)
@case("rows batched", "index_add/segment", terms=1700, size=7, width=18, outer=(2,))
@case("rows, many", "index_add/segment", sample=True, terms=4200, size=130, width=16)
@case("small", "index_add/small", terms=1900, size=120, width=5)
@case(
    "small bf16 alpha", "index_add/small", sample=True, terms=90, size=19, width=130, dtype=BF16, alpha=-1.5, outer=(2,)
)
@case("small special", "index_add/small", terms=80, size=50, width=16, special=24)
@case("bins", "index_add/fixed_point", terms=3400, size=300, width=5)
@case("bins special", "index_add/fixed_point", terms=17000, size=4000, width=1, special=40)
@case(
    "bins bf16 alpha",
    "index_add/fixed_point",
    sample=True,
    terms=6000,
    size=9,
    width=1,
    dtype=BF16,
    alpha=0.3,
    outer=(3,),
)
@case("integers", "index_add/integer", sample=True, terms=900, size=11, width=3, dtype=torch.int64)
def _(draw, terms, size, width, outer=(), alpha=1, **kind):
    out, src = draw.values(*outer, size, width, **kind), draw.values(*outer, terms, width, **kind)
    return out.index_add_(len(outer), draw.index(terms, size=size, dtype=torch.int32), src, alpha=alpha)


@case("negative zeros in bins", "index_add/fixed_point", terms=17000, size=4000)
@case("negative zeros in segments", "index_add/segment", terms=400, size=20)
def _(draw, terms, size):
    src = draw.values(terms)
    src = torch.where(src.abs() > 2, src.sign(), src.abs() * 0 * torch.where(src > 1, 1, -1))
    return (-src.new_zeros(size)).index_add_(0, draw.index(terms, size=size, skewed=False), src)


@case("subnormals in bins", "index_add/fixed_point", terms=17000)
@case("subnormals in segments", "index_add/segment", terms=900)
def _(draw, terms):
    src = (draw.values(terms).double() * 2.0**-135).float().to(F64 if draw.wide else F32)
    return src.new_zeros(7).index_add_(0, draw.index(terms, size=7), src)


@case("transposed", "index_add/segment")
def _(draw):
    return draw.values(20, 9).t().index_add_(0, draw.index(1800, size=9)[::2], draw.values(20, 900).t())


for reduce in ("prod", "mean", "amax", "amin"):

    @case(
        f"{reduce} rows",
        "index_reduce/segment",
        sample=reduce == "mean",
        reduce=reduce,
        terms=1800,
        size=6,
        include_self=True,
    )
    @case(
        f"{reduce} small",
        "index_reduce/small",
        sample=reduce == "amax",
        reduce=reduce,
        terms=70,
        size=40,
        include_self=False,
        special=60,
    )
    @case(f"{reduce} int", "index_reduce/small", reduce=reduce, terms=40, size=20, include_self=True, dtype=torch.int32)
    def _(draw, reduce, terms, size, include_self, **kind):
        out, src = (draw.values(rows, 6, near_one=reduce == "prod", **kind) for rows in (size, terms))
        return out.index_reduce_(0, draw.index(terms, size=size), src, reduce, include_self=include_self)


@case("elements in bins", "scatter_add/fixed_point", shape=(3, 2000, 3), size=50)
@case("elements sorted", "scatter_add/segment", shape=(2, 120, 17), size=3)
@case("elements small", "scatter_add/small", shape=(2, 9, 3), size=5)
@case("elements far apart", "scatter_add/segment", shape=(3, 700, 1), size=40000)
@case("batched rows", "scatter_add/segment", shape=(3, 900, 1), size=4, width=20)
def _(draw, shape, size, width=None):
    outer, terms, width = shape[0], shape[1], width or shape[2]
    index = draw.index(*shape, size=size).expand(outer, terms, width)
    return draw.values(outer + 1, size, width + 1).scatter_add_(1, index, draw.values(outer, terms + 2, width))


@case("sum without self", "scatter_reduce/segment")
def _(draw):
    index = draw.index(900, size=8) * 2
    return draw.values(16).scatter_reduce_(0, index, draw.values(900), "sum", include_self=False)


@case("last element", "scatter/last_write", sample=True, shape=(3, 700, 2), size=40)
@case("last element complex", "scatter/last_write", shape=(1, 90, 1), size=40, dtype=torch.complex128)
@case("last element far apart", "scatter/segment", sample=True, shape=(2, 40, 1), size=600_000, dtype=F16)
def _(draw, shape, size, **kind):
    out = draw.values(shape[0], size, shape[2], **kind)
    return out.scatter_(1, draw.index(*shape, size=size), draw.values(*shape, **kind))


@case("last row", "index_copy/last_write")
def _(draw):
    return draw.values(2, 30, 33).index_copy_(1, draw.index(100, size=30), draw.values(2, 100, 33))


@case("two indices apart", "index_put/segment", sample=True, accumulate=True)
@case("two indices apart, last", "index_put/last_write", accumulate=False)
def _(draw, accumulate):
    indices = [draw.index(30, 1, size=8) - 4, None, draw.index(20, size=6) - 3]
    return aten.index_put_(draw.values(4, 5, 3), indices, draw.values(30, 20, 5), accumulate)


@case("one value at many places", "index_put/fill")
def _(draw):
    x = draw.values(4, 9, 3)
    return aten.index_put_(x, [None, draw.index(5, 2, size=12) - 6], torch.tensor(-2.5, dtype=x.dtype))


@case("select rows", "index_select/rows", sample=True, expanded=False)
@case("gather rows", "gather/rows", expanded=True)
def _(draw, expanded):
    table, index = draw.values(50, 2, 6)[::2], draw.index(2**17 + 3, size=25)
    return table.gather(0, index.view(-1, 1, 1).expand(-1, 2, 6)) if expanded else table.index_select(0, index)


@case("put", "put/fixed_point")
def _(draw):
    return draw.values(7, 9).t().put_(draw.index(17000, size=126) - 63, draw.values(17000), accumulate=True)


@case("embedding", "embedding_backward/segment", rows=12, by_frequency=False, dtype=BF16)
@case("embedding by frequency, few rows used", "embedding_backward/segment", rows=9000, by_frequency=True)
def _(draw, rows, by_frequency, **kind):
    indices = draw.index(3, 600 if rows == 12 else 40, size=rows)
    return aten.embedding_dense_backward(draw.values(*indices.shape, 24, **kind), indices, rows, 0, by_frequency)


@case("bag sum", "embedding_bag_backward/segment", mode="sum")
@case("bag mean", "embedding_bag_backward/segment", mode="mean")
def _(draw, mode):
    table, indices = draw.values(12, 20).requires_grad_(), draw.index(100, 9, size=12)
    weights = draw.values(100, 9) if mode == "sum" else None
    out = torch.nn.functional.embedding_bag(indices, table, mode=mode, per_sample_weights=weights, padding_idx=3)
    return torch.autograd.grad(out, table, draw.values(100, 20))[0]


for layout in ("csr", "csc", "coo", "uncoalesced", "bsr", "bsc"):

    @case(f"{layout} times vector", "sparse_mm/segment", sample=layout == "csc", layout=layout, width=())
    @case(f"{layout} times matrix", "sparse_mm/segment", sample=layout == "csr", layout=layout, width=(12,))
    def _(draw, layout, width):
        block, side = (2, 3) if layout in ("bsr", "bsc") else None, 900 if width else 3600
        matrix, dense = draw.sparse(10, side, 3 * side, layout, block=block), draw.values(side, *width)
        return (matrix.to_dense() if draw.wide else matrix) @ dense


@case("matrix times csr bf16", "sparse_mm/segment", layout="csr", dtype=BF16)
@case("matrix times bsr f64", "sparse_mm/segment", layout="bsr", dtype=F64, block=(3, 2))
@case("matrix times coo complex", "sparse_mm/segment", layout="coo", dtype=C64)
def _(draw, layout, dtype, block=None):
    matrix, dense = draw.sparse(30, 8, 200, layout, dtype, block), draw.values(5, 30, dtype=dtype)
    addend = draw.values(8, dtype=dtype)
    return torch.addmm(addend, dense, matrix.to_dense() if draw.wide else matrix, beta=0.5, alpha=-3)
