"""Dense products across batches: their bits, their accuracy, and what they leave to PyTorch."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops.matmul.cpu import product as compiled
from samebits.ops.matmul.reference import product as reference
from tests.harness import DEVICES, assert_same_bits, counting, instruction_sets, using_instructions

each_device = pytest.mark.parametrize("device", DEVICES)


def batches(**options):
    return samebits.reproducible(across="batches", **options)


def normal(*shape, device="cpu", dtype=F32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@pytest.mark.parametrize(
    ("instructions", "dtype"),
    [*((x, F32) for x in instruction_sets()), *((instruction_sets()[-1], x) for x in (BF16, F64))],
)
def test_c_gives_the_bits_of_the_reference(instructions, dtype, monkeypatch):
    for kernel in (compiled._by_panels, compiled._by_streams, compiled._in_one_chain):
        monkeypatch.setattr(kernel, "_loaded", {})
    draw = Draw("c")
    # One term; several panels deep; several programs down, and across; one column; and rows that are streamed.
    for rows, inner, columns in ((9, 1, 5), (11, 530, 19), (100, 33, 70), (40, 70, 1), (3, 150, 600)):
        a, b = draw.values(2, rows, inner, dtype=dtype, special=20_000), draw.values(2, inner, columns, dtype=dtype)
        for addend, *scales in (
            (draw.values(columns, dtype=dtype), 1, 1),
            (draw.values(2, rows, 1, dtype=dtype), 0.3, -1.7),
        ):
            one = addend if addend.dim() == 1 else addend[0]
            for left, dense, added in ((a, b, addend), (a, b[:1].expand_as(b), addend), (a[0], b[0], one)):
                reference.product(expected := a.new_empty(*left.shape[:-1], columns), left, dense, added, *scales)
                for right in (dense, transposed(dense)):
                    with using_instructions(instructions):
                        compiled.product(ours := torch.zeros_like(expected), left, right, added, *scales)
                    assert_same_bits(ours, expected)


def transposed(x):
    """The same values, with dense columns. An expanded batch stays one."""
    return (x if x.stride(0) else x[:1]).mT.contiguous().mT.expand_as(x)


@each_device
def test_zeros_between_a_batchs_terms_move_no_bit(device):
    a, b, kept = (
        normal(2, 3, 90, device=device),
        normal(2, 90, 70, device=device),
        torch.arange(90, device=device) % 9 > 0,
    )
    with batches(), counting() as ran:
        assert torch.equal(torch.bmm(a * kept, b), torch.bmm(a[..., kept], b[:, kept]))
    assert ran["bmm"] == 2


@pytest.mark.gpu
def test_slabs_of_rows_move_no_bit_and_bound_the_copy():
    x, weight, bias = (
        normal(13_000, 4096, device="cuda"),
        normal(9000, 4096, device="cuda"),
        normal(9000, device="cuda"),
    )
    with batches(precision="ieee"):
        torch.cuda.reset_peak_memory_stats()
        whole = F.linear(x, weight, bias)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100 << 20
        for part in (slice(0, 1), slice(6000, 6300), slice(12_900, None)):
            assert torch.equal(whole[part], F.linear(x[part], weight, bias))
    torch.testing.assert_close(
        whole[::97].double(), F.linear(x[::97].double(), weight.double(), bias.double()), rtol=0, atol=2e-4
    )


@each_device
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_row_has_the_same_bits_by_every_route(dtype, device):
    x, weight, bias = (normal(*shape, device=device, dtype=dtype) for shape in ((3, 8, 600), (40, 600), (40,)))
    row = x[0, 0]
    routes = [
        lambda: F.linear(x, weight, bias)[0, 0],
        lambda: F.linear(x[:, :2], weight, bias)[0, 0],
        lambda: F.linear(x[:1, :1], weight.detach().requires_grad_(), bias)[0, 0].detach(),
        lambda: F.linear(row, weight, bias),
        lambda: (weight @ x.mT)[0, :, 0] + bias,
        lambda: torch.addmv(bias, weight, row),
        lambda: torch.stack([row @ column for column in weight]) + bias,
        lambda: torch.einsum("btd,fd->fbt", x, weight)[:, 0, 0] + bias,
        lambda: torch.tensordot(x, weight.T.contiguous(), 1)[0, 0] + bias,
        lambda: torch.addmm(bias, x[0], weight.T, out=x.new_empty(0))[0],
        lambda: bias.repeat(8, 1).addmm_(x[0], weight.T)[0],
    ]
    assert len({tuple(route().tolist()) for route in routes}) > 1
    with batches():
        for route in routes:
            assert_same_bits(route(), routes[0]())


@each_device
def test_autocast_keeps_a_row(device):
    x, layer = normal(50, 3, 600, device=device), torch.nn.Linear(600, 40, device=device)
    with batches(), torch.autocast(device, BF16), counting() as ran:
        whole = layer(x)
        assert_same_bits(layer(x[7:8, 1:2]), whole[7:8, 1:2])
    assert whole.dtype == BF16 and ran["mm"] == 2


def test_on_a_cpu_two_matrices_may_be_padded_too():
    weights, values = normal(5, 700), normal(700, 20)

    def results():
        return {tuple((F.pad(weights, (n, 3)) @ F.pad(values, (0, 0, n, 3))).flatten().tolist()) for n in range(18)}

    assert len(results()) > 1
    with batches():
        assert len(results()) == 1


@each_device
def test_a_sum_that_underflows_does_not_show_its_padding(device):
    a, b = torch.full((1, 2, 16), 1e-30, device=device), torch.full((1, 16, 2), -1e-30, device=device)
    with batches():
        assert_same_bits(F.pad(a, (0, 40)) @ F.pad(b, (0, 0, 0, 40)), a @ b)


@each_device
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("inner", [384, 4096, 40_000])
def test_is_about_as_accurate_as_pytorch(inner, dtype, device):
    a, b = normal(24, inner, device=device, dtype=dtype), normal(inner, 32, device=device, dtype=dtype)
    exact = a.double() @ b.double()
    with batches():
        ours = a @ b
    # For so few rows cuBLAS splits the sum finely. For many it makes one chain, which is worse than ours.
    stock = max(((a.repeat(n, 1) @ b)[:24] - exact).norm() for n in ((1,) if device == "cpu" else (1, 2000)))
    assert (ours - exact).norm() <= 2.5 * stock


@each_device
def test_float32_times_the_identity_is_exact(device):
    x = Draw("identity", device).values(7, 600)
    with batches():
        assert_same_bits(x @ torch.eye(600, device=device), x)


FORMS = {
    "addbmm": (lambda *x: torch.addbmm(*x, beta=2, alpha=0.5), (4, 1), (3, 4, 9), (3, 9, 5)),
    "addbmm_": (lambda x, *rest: x.clone().addbmm_(*rest), (4, 5), (3, 4, 9), (3, 9, 5)),
    "addmv_": (lambda x, *rest: x.clone().addmv_(*rest, beta=-1), (4,), (4, 9), (9,)),
    "addmv with a number": (torch.addmv, (), (4, 9), (9,)),
    "baddbmm_": (lambda x, *rest: x.clone().baddbmm_(*rest, alpha=3), (3, 4, 5), (3, 4, 9), (3, 9, 5)),
    "beta 0 ignores NaN": (lambda x, *rest: torch.addmm(x * torch.nan, *rest, beta=0), (4, 5), (4, 9), (9, 5)),
    "transposed addend": (lambda x, *rest: torch.addmm(x.T, *rest), (5, 4), (4, 9), (9, 5)),
    "gaps": (lambda a, b: a[::2, ::3] @ b[::3, ::2], (8, 27), (27, 10)),
    "expanded": (lambda a, b: a.expand(4, 9) @ b.expand(9, 5), (1, 1), (9, 1)),
    "relu": (torch._addmm_activation, (5,), (4, 9), (9, 5)),
    "gelu": (lambda *x: torch._addmm_activation(*x, use_gelu=True), (5,), (4, 9), (9, 5)),
    "vdot": (torch.vdot, (9,), (9,)),
    "bilinear": (F.bilinear, (4, 9), (4, 6), (5, 9, 6), (5,)),
}


@each_device
@pytest.mark.parametrize("name", FORMS)
def test_each_form_means_what_it_does_in_pytorch(name, device):
    fn, *shapes = FORMS[name]
    args = [normal(*shape, device=device) for shape in shapes]
    expected = fn(*args)
    with batches(), counting() as ran:
        torch.testing.assert_close(fn(*args), expected)
    assert ran["mm"] or ran["bmm"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x),
        lambda x: torch.mm(x, x.T.double()),
        lambda x: torch.mm(x[0], x.T),
        lambda x: torch.bmm(x.expand(2, 3, 4), x.T.expand(3, 4, 3)),
        lambda x: torch.addmm(x, x, x.T),
        lambda x: torch.addmm(x[0, :3], x, x.T, alpha=1j),
        lambda x: x[:1, :3].addmm_(x, x.T),
        lambda x: torch.mv(x, x),
        lambda x: torch.dot(x[0], x[:, 0]),
        lambda x: torch.einsum("ij,jk->ik", x, x),
        lambda x: torch.einsum("ij,kj->iz", x, x),
    ],
)
def test_bad_calls_get_pytorchs_error(call):
    with pytest.raises(RuntimeError) as stock:
        call(torch.ones(3, 4))
    with batches(), pytest.raises(RuntimeError) as ours:
        call(torch.ones(3, 4))
    assert str(ours.value) == str(stock.value)


def test_integers_and_empty_factors_are_pytorchs():
    with batches():
        assert (torch.ones(2, 3, dtype=torch.int64) @ torch.ones(3, 2, dtype=torch.int64)).tolist() == [[3, 3]] * 2
        assert torch.addmm(torch.ones(2), torch.ones(1, 0), torch.ones(0, 2)).tolist() == [[1, 1]]


@each_device
@pytest.mark.parametrize("dtype", [F32, F64])
def test_complex_products_are_right_and_invariant(device, dtype):
    def drawn(*shape):
        return torch.view_as_complex(normal(*shape, 2, device=device, dtype=dtype))

    x, weight, bias, modes = drawn(37, 70), drawn(9, 70), drawn(9), drawn(7, 3, 10)
    forms = [
        lambda x: x @ weight.mH,
        lambda x: F.linear(x.conj(), weight, bias),
        lambda x: torch.addmm(bias, x, weight.T, beta=2j, alpha=1 - 1j),
        lambda x: torch.mm(x, weight.T, out=x.new_empty(0)),
        lambda x: torch.einsum("bix,iox->box", x.view(-1, 7, 10), modes),
        lambda x: x @ weight[0].conj(),
        lambda x: torch.stack([torch.vdot(row, weight[0]) + torch.dot(row.conj(), weight[1]) for row in x]),
    ]
    for form in forms:
        with batches():
            whole = form(x)
            assert torch.equal(whole[5:6], form(x[5:6]))
        torch.testing.assert_close(whole, form(x), rtol=0, atol=1e-4 if dtype == F32 else 1e-12)
    with batches():
        padded = torch.bmm(F.pad(x, (3, 5))[None], F.pad(weight, (3, 5)).T[None])
        assert torch.equal(padded, torch.bmm(x[None], weight.T[None]))


@each_device
def test_gradients_are_pytorchs_but_a_recomputation_is_ours(device):
    x, weight = normal(5, 600, device=device).requires_grad_(), normal(600, 600, device=device)

    def layers(x):
        return (x @ weight).square().sum()

    with batches():
        loss = layers(x)
        with counting() as ran:
            (expected,) = torch.autograd.grad(loss, x)
        assert not ran["mm"]
        for reentrant, _ in itertools.product((False, True), range(3)):
            x.grad = None
            checkpoint(layers, x, use_reentrant=reentrant).backward()
            assert_same_bits(x.grad, expected)


@pytest.mark.parametrize(("dtype", "other"), [(F32, F32), (BF16, BF16), (BF16, F32), (F64, torch.int64)])
def test_addr_means_what_pytorchs_does_and_keeps_a_row(dtype, other):
    addend, column, row = normal(5, 37, dtype=dtype), normal(5, dtype=other), normal(37, dtype=dtype)
    with batches():
        whole = torch.addr(addend, column, row, beta=0.3, alpha=1.7)
        assert_same_bits(torch.addr(addend[3], column[3:4], row, beta=0.3, alpha=1.7), whole[3:4])
        assert_same_bits(addend.to(whole.dtype, copy=True).addr_(column, row, beta=0.3, alpha=1.7), whole)
        with pytest.raises(RuntimeError, match="size mismatch"):
            addend[:1].clone().addr_(column, row)
    exact = torch.addr(addend.double(), column.double(), row.double(), beta=0.3, alpha=1.7)
    torch.testing.assert_close(whole, exact.to(torch.promote_types(dtype, other)))
