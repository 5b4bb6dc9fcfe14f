import re

import pytest
import torch

from samebits import ops
from samebits.errors import UnsupportedError
from tests.harness import DEVICES, kernels_on_cpu, overridden

BAD = {
    "dim": lambda x, i: ("index_add", x, 2, i, x[:3].clone()),
    "source shape": lambda x, i: ("index_add", x, 0, i, x[:3, :2].clone()),
    "index length": lambda x, i: ("index_add", x, 0, i, x.clone()),
    "source dtype": lambda x, i: ("index_add", x, 0, i, x[:3].double()),
    "float index": lambda x, i: ("index_add", x, 0, i.float(), x[:3].clone()),
    "matrix index": lambda x, i: ("index_add", x, 0, i[None], x[:3].clone()),
    "int32 copy": lambda x, i: ("index_copy", x, 0, i.int(), x[:3].clone()),
    "reduction": lambda x, i: ("index_reduce", x, 0, i, x[:3].clone(), "sum"),
    "scatter rank": lambda x, i: ("scatter_add", x, 0, i, x.clone()),
    "index wider than self": lambda x, i: ("scatter_add", x, 0, i.repeat(1, 3), x.repeat(1, 3)),
    "index longer than src": lambda x, i: ("scatter", x, 0, i[:, None], x[:2].clone()),
    "scatter reduction": lambda x, i: ("scatter_reduce", x, 0, i[:, None], x.clone(), "median"),
    "put length": lambda x, i: ("put", x, i, x.clone()),
    "values shape": lambda x, i: ("index_put", x, (i,), x.clone(), True),
    "indices that don't broadcast": lambda x, i: ("index_put", x, (i, i[:2]), x.new_ones(1), True),
    "too many indices": lambda x, i: ("index_put", x, (i, i, i), x.new_ones(1), True),
    "mask shape": lambda x, i: ("index_put", x, (i > 0,), x[0].clone(), True),
    "gather rank": lambda x, i: ("gather", x.requires_grad_(), 0, i),
    "select dim": lambda x, i: ("index_select", x.requires_grad_(), 3, i),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", BAD)
def test_bad_arguments_raise_as_in_pytorch(fault, device):
    name, *args = BAD[fault](torch.ones(4, 5, device=device), torch.tensor([0, 1, 1], device=device))
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        getattr(torch, name)(*args)
    message = re.escape(str(stock.value).splitlines()[0])
    with pytest.raises(stock.type, match=message):
        getattr(ops, name)(*args)
    with overridden(), pytest.raises(stock.type):
        getattr(torch, name)(*args)


@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
@pytest.mark.parametrize(("terms", "width"), [(3, 1), (20000, 1), (300, 32)])
def test_an_index_out_of_range_names_itself_and_changes_nothing(bad, terms, width):
    x, index = torch.zeros(4, width), torch.ones(terms, dtype=torch.long)
    index[-1] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size 4"):
        ops.index_add_(x, 0, index, torch.ones(terms, width))
    assert not x.any()


def test_each_of_several_indices_is_checked():
    rows, columns = torch.tensor([0]), torch.tensor([5])  # flattened, this would land in the next row
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        ops.index_put(torch.zeros(4, 5), [rows, columns], torch.ones(1))


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs the interpreter, where assertions don't stop a kernel")
@pytest.mark.parametrize(
    ("method", "terms", "size", "width"),
    [("index_add_", 9, 4, 2), ("index_add_", 17000, 4, 1), ("index_add_", 300, 4, 16), ("index_copy_", 9, 4, 2)],
)
def test_kernels_never_write_through_a_bad_index(method, terms, size, width):
    pytest.importorskip("triton")
    guarded = torch.zeros(3, size, width)
    index = torch.tensor([1, -1, size, 2**32]).repeat(terms)[:terms]
    with overridden(), kernels_on_cpu():
        getattr(guarded[1], method)(0, index, torch.ones(terms, width))
    assert guarded.any(2).nonzero().tolist() == [[1, 1]]


def test_overlap_is_refused_or_read_first():
    x, index = torch.arange(6.0), torch.tensor([1, 2, 0])
    with overridden() as ran:
        with pytest.raises(RuntimeError, match="single memory location"):
            x.index_add_(0, index, x[:3])
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.zeros(1).expand(3).index_add_(0, index, x[:3])
        x[:3].index_add_(0, index, x[3:])
    assert x.tolist() == [5, 4, 6, 3, 4, 5] and ran["index_add"] == 1


def test_by_name_never_falls_back_to_a_path_that_may_vary():
    mask = torch.tensor([1, 0, 1], dtype=torch.uint8)
    with pytest.warns(UserWarning), pytest.raises(UnsupportedError, match=r"samebits\.reproducible"):
        ops.index_put(torch.zeros(3), [mask], torch.ones(2))


def test_out_is_checked():
    x, index = torch.ones(3), torch.tensor([0, 0, 1])
    with pytest.raises(RuntimeError, match="float64"):
        ops.index_add(x, 0, index, x, out=x.double())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        ops.index_add(x.clone().requires_grad_(), 0, index, x, out=x.clone())
    with pytest.warns(UserWarning, match="resized"):
        assert ops.index_add(x, 0, index, x, out=torch.ones(7)).tolist() == [3, 2, 1]


def test_plans_are_checked():
    with pytest.raises(TypeError, match=r"shape \[2, 3\]"):
        ops.IndexPlan(torch.zeros(2, 3, dtype=torch.long), 4)
    with pytest.raises(ValueError, match="-1"):
        ops.IndexPlan(torch.tensor([0]), -1)
    with pytest.raises(IndexError, match="index 4"):
        ops.IndexPlan(torch.tensor([4]), 4)
    with pytest.raises(ValueError, match="size=5"):
        ops.index_add(torch.zeros(5), 0, ops.IndexPlan(torch.tensor([0]), 4), torch.ones(1))
