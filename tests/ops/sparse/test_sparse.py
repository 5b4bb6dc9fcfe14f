import pytest
import torch

from samebits import ops
from samebits.errors import SamebitsWarning, UnsupportedError
from samebits.formats import report
from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, counting, overridden

LAYOUTS = ["csr", "csc", "coo", "uncoalesced", "bsr", "bsc"]


def matrix(draw, layout, dtype=torch.float64, count=40):
    return draw.sparse(6, 12, count, layout, dtype, (2, 3) if layout in ("bsr", "bsc") else None)


def dense(x):
    return x.detach().cpu().to_dense()


def assert_close(actual, expected):
    torch.testing.assert_close(dense(actual), expected, rtol=1e-12, atol=1e-12)


CALLS = {
    "mm": lambda lib, a, v: lib.mm(a, v(12, 5)),
    "mm, transposed": lambda lib, a, v: lib.mm(a.t(), v(5, 6).t()),
    "mm, on the right": lambda lib, a, v: lib.mm(v(4, 6), a),
    "mm, transposed on the right": lambda lib, a, v: lib.mm(v(1, 12), a.t()),
    "mm, conjugate": lambda lib, a, v: lib.mm(a, v(12, 5).conj()),
    "mm, no columns": lambda lib, a, v: lib.mm(a, v(12, 1)[:, :0]),
    "mm, out": lambda lib, a, v: lib.mm(a, v(12, 5), out=v(6, 5)),
    "mv": lambda lib, a, v: lib.mv(a, v(24)[::2]),
    "mv, transposed": lambda lib, a, v: lib.mv(a.t(), v(6)),
    "addmm": lambda lib, a, v: lib.addmm(v(5), a, v(12, 5), beta=0.5, alpha=2),
    "addmm, beta 0 skips NaN": lambda lib, a, v: lib.addmm(v(6, 5) * torch.nan, a, v(12, 5), beta=0),
    "addmm, out is the addend": lambda lib, a, v: lib.addmm(c := v(6, 5), a, v(12, 5), beta=3, out=c),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_match_the_dense_ones(layout, dtype, device):
    calls = dict(CALLS)
    if layout not in ("coo", "uncoalesced"):  # PyTorch has no addmv for COO
        calls["addmv"] = lambda lib, a, v: lib.addmv(v(6), a, v(12), beta=-1, alpha=0.25)
    for name, call in calls.items():

        def run(lib, device, convert=lambda a: a, name=name, call=call):
            draw = Draw(name, device)
            return call(lib, convert(matrix(draw, layout, dtype)), lambda *shape: draw.values(*shape, dtype=dtype))

        with overridden() as ran:
            ours = run(torch, device)
        assert ran["sparse_mm"], name
        assert_close(ours, run(torch, "cpu", dense))
        assert_same_bits(run(ops, device), ours)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", ["left", "right", "vector"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_by_name(layout, dtype, side, device):
    draw = Draw("gradients", device)
    a = matrix(draw, layout, dtype).requires_grad_()
    x = draw.values(*{"left": (12, 5), "right": (5, 6), "vector": (12,)}[side], dtype=dtype).requires_grad_()

    def gradients(lib, a, x):
        y = lib.mm(x, a) if side == "right" else lib.mm(a, x) if side == "left" else lib.mv(a, x)
        return torch.autograd.grad(y, (a, x), Draw("upstream", y.device).values(*y.shape, dtype=dtype))

    with counting() as ran:
        to_a, to_x = gradients(ops, a, x)
    assert ran["sparse_mm"] == 2 and to_a.layout == a.layout
    full_a, full_x = gradients(torch, dense(a).requires_grad_(), dense(x).requires_grad_())
    stored = dense(a) != 0
    if layout in ("bsr", "bsc"):
        stored = stored.view(3, 2, 4, 3).any(1, True).any(3, True).expand(3, 2, 4, 3).reshape(6, 12)
    assert_close(to_a, full_a * stored)
    assert_close(to_x, full_x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr"])
def test_backward_of_unmodified_code(layout, device):
    draw = Draw("backward", device)
    a, x = matrix(draw, layout), draw.values(12, 5).double().requires_grad_()
    with overridden() as ran:
        (gradient,) = torch.autograd.grad((a @ x).square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(gradient.sum(), x)
    assert ran["sparse_mm"] == 4
    gram = 2 * dense(a).t() @ dense(a)
    assert_close(gradient, gram @ dense(x))
    assert_close(second, gram @ torch.ones_like(dense(x)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_sparse_mm_keeps_its_sparse_gradient(layout, device):
    draw = Draw("sparse gradient", device)
    a, x = matrix(draw, layout).requires_grad_(), draw.values(12, 5).double()
    with overridden() as ran:
        torch.sparse.mm(a, x).sum().backward()
    assert ran["sparse_mm"]
    assert_close(a.grad, dense(x).sum(1) * (dense(a) != 0))


def test_second_derivatives_by_name():
    draw = Draw("second")
    a, x = matrix(draw, "csr"), draw.values(12, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: ops.mm(a, x).square(), x)


def test_layouts_that_store_a_row_in_one_order_give_one_result():
    x = Draw("x").values(900)
    csr, csc, coo = (ops.mv(Draw("a").sparse(4, 900, 3000, layout), x) for layout in ("csr", "csc", "coo"))
    assert_same_bits(csc, csr)
    assert_same_bits(coo, csr)


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", torch.sparse_coo),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (torch.sparse_coo, torch.sparse_csr)),
    ],
    ids=str,
)
def test_batches(device, layout):
    draw = Draw("batches", device)
    a, b = draw.values(3, 6, 6).double().tril(), draw.values(3, 6, 4).double()
    with overridden() as ran:
        assert_close(torch.bmm(a.to_sparse(layout=layout), b), dense(a @ b))
        if layout == torch.sparse_csr:
            assert_close(torch.baddbmm(b, a.to_sparse_csr(), b, beta=2), dense(2 * b + a @ b))
    assert ran["sparse_mm"] == 1 + (layout == torch.sparse_csr)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_matrix_with_no_entries(layout, device):
    kind = getattr(torch, "sparse_coo" if layout == "uncoalesced" else f"sparse_{layout}")
    a = torch.zeros(4, 6, device=device).to_sparse(layout=kind, blocksize=(2, 2) if layout[0] == "b" else None)
    assert_same_bits(ops.mm(a, torch.full((6, 3), torch.nan, device=device)), torch.zeros(4, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_to_dense_adds_duplicates(device):
    draw = Draw("to_dense", device)
    where, values = draw.index(2, 50, size=3), draw.values(50, 2).double().requires_grad_()
    with counting() as ran:
        ours = ops.to_dense(torch.sparse_coo_tensor(where, values, (3, 4, 2)))
    assert ran["index_put"]
    stock = torch.sparse_coo_tensor(where, values, (3, 4, 2)).to_dense()
    assert_close(ours, dense(stock))
    assert_close(*(dense(torch.autograd.grad(y.square().sum(), values)[0]) for y in (ours, stock)))


def test_bad_operands():
    a = torch.eye(3).to_sparse_csr()
    with pytest.raises(RuntimeError, match="3x3 and 4x2"):
        ops.mm(a, torch.ones(4, 2))
    with overridden(), pytest.raises(RuntimeError, match="3x3 and 4x2"):
        a @ torch.ones(4, 2)
    with pytest.raises(UnsupportedError, match="one sparse matrix"):
        ops.mm(torch.eye(3), torch.eye(3))
    with pytest.raises(IndexError, match="index 7"):
        ops.mv(torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 3), check_invariants=False), torch.ones(3))


def test_a_product_that_we_cannot_serve_is_refused(tmp_path):
    x = torch.eye(3, dtype=torch.long)
    with overridden(), pytest.raises(UnsupportedError, match=r"torch\.sparse_coo"):
        torch.addmm(x, x.to_sparse(), x, beta=1.5)
    with pytest.warns(SamebitsWarning, match="addmm") as caught, overridden(warn_only=True, run_dir=tmp_path):
        for size in (3, 2):
            torch.addmm(x[:size], x[:size].to_sparse(), x, beta=1.5)
    assert sum("addmm" in str(warning.message) for warning in caught) == 1
    assert report.read(tmp_path)["nondeterministic_ops"] == ["sparse addmm"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [[4, 0, 4, 4], []])
def test_hspmm_is_served(rows, device):
    where = torch.tensor([rows, [1, 2, 1, 0][: len(rows)]], dtype=torch.long, device=device)
    a = torch.sparse_coo_tensor(where, torch.arange(1.0, len(rows) + 1, device=device), (6, 3), check_invariants=True)
    b = torch.arange(6.0, device=device).view(3, 2)
    with overridden() as ran:
        results = torch.hspmm(a, b), torch.hspmm(a, b, out=b.to_sparse())
    assert ran["sparse_mm"] == 2
    for result in results:
        assert result._indices().tolist() == [sorted(set(rows))]
        assert torch.equal(result.to_dense(), a.to_dense() @ b)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_sparse_product_is_added_to_a_matrix_of_another_pattern(layout, device):
    draw = Draw("three sparse", device)
    addend, a, b = (draw.sparse(*shape, 30, layout, torch.float64) for shape in ((9, 11), (9, 7), (7, 11)))
    with overridden(fill_memory=True) as ran:
        results = [torch.addmm(addend, a, b, beta=0.5, alpha=-3)]
        results.append(torch.addmm(addend, a, b, beta=0.5, alpha=-3, out=addend.clone()))
        results.append(addend.clone().addmm_(a, b, beta=0.5, alpha=-3))
    assert ran["sparse_mm/apart"] == 3
    for result in results:
        assert result.layout == addend.layout
        assert_close(result, 0.5 * dense(addend) - 3 * dense(a) @ dense(b))
