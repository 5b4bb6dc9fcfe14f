import threading

import pytest
import torch
from torch import nn

from samebits import SamebitsError
from samebits.runtime.inspection import sparse_parts
from samebits.values.copies import Copy
from tests.harness import same_bytes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

VIEWS = {
    "transposed": lambda x: x.t(),
    "gaps and offset": lambda x: x[1:, 1::2],
    "expanded": lambda x: x[:, :1].expand(4, 1000),
    "overlapping": lambda x: x.view(-1).unfold(0, 3, 1),
    "scalar": lambda x: x[2, 2],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: x.view(torch.complex64).conj(),
}


@pytest.mark.parametrize("to_cpu", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_geometry_is_kept_on_new_memory(view, to_cpu):
    x = view(torch.randn(4, 6))
    new = Copy(x, to_cpu=to_cpu).value
    assert (new.stride(), new.storage_offset(), new.is_conj()) == (x.stride(), x.storage_offset(), x.is_conj())
    assert same_bytes(new, x)
    assert new.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_arguments_that_share_memory_still_do():
    layer = nn.Linear(3, 3)
    row = layer.weight.detach()[1]
    new_layer, first, nest = Copy((layer, row, {"again": row, "bits": row.view(torch.int32)})).value
    assert first is nest["again"]
    assert type(new_layer.weight) is nn.Parameter
    first.zero_()
    assert not new_layer.weight[1].any()
    assert not nest["bits"].any()
    assert row.all()


def test_optimizer_steps_the_copied_module_with_the_copied_gradients():
    layer = nn.Linear(2, 1)
    layer(torch.ones(2)).backward()
    before = layer.weight.detach().clone()
    new_layer, optimizer = Copy((layer, torch.optim.SGD(layer.parameters(), lr=1))).value
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert same_bytes(new_layer.weight.detach(), before - 1)
    assert same_bytes(layer.weight.detach(), before)
    assert layer.weight.grad.all()


def test_non_leaf_allows_in_place_ops_and_is_cut_from_the_callers_graph():
    leaf = torch.ones(4, 4, requires_grad=True)
    x = (leaf * 2)[:, ::2]
    with torch.no_grad():
        copy = Copy(x)
    assert (copy.value.is_leaf, copy.value.stride()) == (False, x.stride())
    copy.value.mul_(3).sum().backward()
    assert copy.leaves[0].grad.unique().tolist() == [3]
    assert leaf.grad is None


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_sparse_layouts(layout):
    x = torch.eye(4).to_sparse(layout=layout, blocksize=(2, 2) if layout == torch.sparse_bsr else None)
    new, values = Copy((x.requires_grad_(), sparse_parts(x)["values"])).value
    assert same_bytes(new, x)
    assert new.requires_grad
    values.zero_()
    assert not new.detach().to_dense().any()
    assert x.detach().to_dense().any()


def test_coo_keeps_its_duplicates_and_its_coalesced_mark():
    x = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (2,))
    new, merged = Copy((x, x.coalesce())).value
    assert same_bytes(new, x)
    assert (new.is_coalesced(), merged.is_coalesced()) == (False, True)


def test_subclass_and_attributes():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Tagged).requires_grad_()
    x.tag = "kept"
    new = Copy(x).value
    assert (type(new), new.tag, new.requires_grad, new.is_leaf) == (Tagged, "kept", True, True)


def test_code_is_shared_and_the_uncopyable_is_refused():
    assert Copy((torch, torch.sum, torch.ops.aten.sum.default)).value == (torch, torch.sum, torch.ops.aten.sum.default)
    with pytest.raises(SamebitsError, match=r"lock.*close over it"):
        Copy([threading.Lock()])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_module_gets_its_own_gradients():
    module = torch.jit.script(nn.Sequential(nn.Linear(2, 1)))
    copy = Copy(Copy(module).value)
    torch.autograd.backward(copy.value(torch.ones(2)), inputs=copy.leaves)
    assert [weight.grad.unique().item() for weight in copy.value.parameters()] == [1, 1]
    assert [weight.grad for weight in module.parameters()] == [None, None]
