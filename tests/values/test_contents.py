import dataclasses
import threading
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from samebits import SamebitsError
from tests.harness import same_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self


def full(value):
    return torch.full((2, 2), float(value))


def with_grad(value):
    x = torch.zeros(2, 2, requires_grad=True)
    x.grad = full(value)
    return x


def linear(value):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = full(value)
    return torch.nn.Sequential(layer)


MAKERS = {
    "nest": lambda v: {"a": [Pair(1, (full(v),))], 3: None},
    "tensor keys": lambda v: {full(v): 1},
    "key order": lambda v: dict.fromkeys("ab" if v == 1 else "ba"),
    "length": lambda v: [None] * v,
    "slots": lambda v: Slotted(full(v)),
    "cyclic object": lambda v: Plain(full(v)),
    "float": lambda v: [float("nan"), 0.0 * (1.5 - v)],
    "huge int": lambda v: 10**5000 + v,
    "str": lambda v: "\udc80" * v,
    "bytes": bytes,
    "slice": lambda v: slice(torch.tensor(1 + v * 1e-6)),
    "set": lambda v: {"a", v},
    "decimal": Decimal,
    "iterator": lambda v: iter([v]),
    "array": lambda v: np.arange(3.0)[::-1] * v,
    "big-endian array": lambda v: np.full(2, v, ">f4"),
    "object array": lambda v: np.array([None, [v]], object),
    "record array": lambda v: np.array([(1, v)], np.dtype("i1,f8", align=True)),
    "masked array": lambda v: np.ma.masked_equal([1, 2], v),
    "numpy scalar": np.float32,
    "gradient": with_grad,
    "module": linear,
    "generator": lambda v: torch.Generator().manual_seed(v),
    "uncoalesced": lambda v: torch.sparse_coo_tensor([[0, 0]], [float(v), 3.0 - v], (2,)),
    "sparse indices": lambda v: torch.sparse_coo_tensor([[v]], [1.0], (3,)),
    "sparse shape": lambda v: torch.sparse_coo_tensor([[0]], [1.0], (v,)),
    "csr": lambda v: full(v).to_sparse_csr(),
    "csc": lambda v: full(v).to_sparse_csc(),
    "bsr": lambda v: full(v).to_sparse_bsr((1, 2)),
    "bsc": lambda v: full(v).to_sparse_bsc((1, 2)),
    "nested": lambda v: torch.nested.nested_tensor([full(v), full(0)[:1]]),
    "jagged": lambda v: torch.nested.nested_tensor([full(v), full(0)[:1]], layout=torch.jagged),
    "quantized": lambda v: torch.quantize_per_tensor(full(v), v / 10, 0, torch.qint8),
    "wrapper": lambda v: TwoTensor(full(0), full(v)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_values_agree_and_others_do_not(make):
    assert same_bytes(make(1), make(1))
    assert not same_bytes(make(1), make(2))
    assert not same_bytes(make(2), make(1))


@pytest.mark.parametrize(
    "value",
    [(i for i in range(2)), lambda: 1, torch.ones(1).sum, threading.Lock(), torch.empty(1, device="meta")],
    ids=["generator", "function", "method", "lock", "meta"],
)
def test_what_cannot_be_read_is_refused(value):
    with pytest.raises(SamebitsError, match=r"can't compare result\['x'\], a "):
        same_bytes({"x": value}, {"x": value})
