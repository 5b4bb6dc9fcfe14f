"""Sparse tensors across hardware."""

import pytest
import torch

from samebits.ops._core.draws import Draw
from tests.harness import overridden
from tests.ops.portable import assert_right

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PATTERN = Draw("pattern").sparse(9, 7, 30, "coo")


def matrix(entries, layout=torch.sparse_coo):
    return torch.sparse_coo_tensor(PATTERN.indices(), entries, PATTERN.shape).coalesce().to_sparse(layout=layout)


CALLS = {
    "coo": lambda entries, x: torch.sparse.mm(matrix(entries), x),
    "csr": lambda entries, x: torch.sparse.mm(matrix(entries, torch.sparse_csr), x),
    "mean": lambda entries, x: torch.sparse.mm(matrix(entries, torch.sparse_csr), x, "mean"),
    "max": lambda entries, x: torch.sparse.mm(matrix(entries, torch.sparse_csr), x, "max"),
    "two sparse": lambda entries, x: torch.sparse.mm(matrix(entries), x.to_sparse()).to_dense(),
}


@pytest.mark.parametrize("name", CALLS)
def test_products_and_both_gradients(name):
    draw = Draw(name)
    operands = draw.between(-1, 1, len(PATTERN.values())), draw.between(-1, 1, 7, 3)
    assert_right(CALLS[name], *operands, ran="sparse_add" if name == "max" else "sparse_mm")


def test_sums_and_products_of_duplicates():
    a, b = (Draw(name).sparse(5, 4, 9, "uncoalesced") for name in "ab")

    def results():
        return [(a + b).to_dense(), (a - b).to_dense(), (a * b / 3).to_dense(), torch.ones(4, 5).T.add_(a, alpha=3)]

    with overridden(across="hardware") as ran:
        found = results()
    assert ran["sparse_add/coalesced"]
    torch.testing.assert_close(found, results())


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
def test_a_sparse_embedding_trains(optimizer):
    def trained():
        table = torch.nn.Embedding.from_pretrained(Draw("table").between(-1, 1, 9, 4), freeze=False, sparse=True)
        stepper = optimizer(table.parameters(), lr=0.1)
        for tokens in torch.tensor([[1, 3, 1], [3, 3, 8]]):
            (table(tokens) * table(tokens.flip(0))).sum().backward()
            stepper.step()
        return table.weight

    with overridden(across="hardware") as ran:
        ours = trained()
    assert ran["sparse_add"]
    torch.testing.assert_close(ours, trained())
