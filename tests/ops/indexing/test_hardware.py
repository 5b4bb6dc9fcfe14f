"""Scatters, embeddings, segments and folds across hardware, with their gradients."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from samebits.ops._core.draws import Draw
from tests.harness import overridden, references_on_cpu
from tests.ops.portable import assert_all_same, assert_right, with_gradients

INDEX = torch.tensor([3, 1, 3, 0, 5, 3, 1, 2, 2, 3])
WIDE = INDEX[:, None].expand(10, 4)


def values(*shape):
    return Draw(str(shape)).between(-2, 2, *shape)


SCATTERS = {
    "index_add": lambda x, src: x.index_add(0, INDEX, src, alpha=0.5),
    "index_reduce": lambda x, src: x.index_reduce(0, INDEX, src, "amax"),
    "scatter_reduce": lambda x, src: x.scatter_reduce(0, WIDE, src, "mean", include_self=False),
    "index_put": lambda x, src: x.index_put((INDEX,), src, accumulate=True),
    "put": lambda x, src: x.put(WIDE, src, accumulate=True),
    "gather": lambda x, src: x.gather(0, WIDE.contiguous()) * src,
    "take": lambda x, src: x.take(WIDE) * src,
    "repeat_interleave": lambda x, src: x.repeat_interleave(torch.tensor([4, 0, 1, 2, 2, 1]), 0) * src,
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name):
    assert_right(SCATTERS[name], values(6, 4), values(10, 4), ran="scatter")


def test_the_last_write_wins_in_every_form():
    src, last = values(10, 4), [3, 6, 8, 9, 4]
    with overridden(across="hardware") as ran:
        x = torch.zeros(4, 6).T
        found = [x.index_copy(0, INDEX, src), x.scatter(0, WIDE, src), x.index_put((INDEX,), src)]
        x[INDEX[:, None], torch.arange(4)] = src
    assert ran["scatter"] == 4
    assert all(torch.equal(each[[0, 1, 2, 3, 5]], src[last]) for each in (*found, x))


def test_writes_that_need_no_order_are_left_to_pytorch():
    x, mask = values(6, 4), torch.arange(6) < 2
    with overridden(across="hardware") as ran:
        x[mask], x[INDEX[4:6]], x[INDEX[:0]] = torch.ones(2, 4), 2.0, torch.ones(0, 4)
        x.scatter_add_(0, WIDE[:0], torch.ones(0, 4))
    assert not ran["scatter"] and x[[0, 1, 3, 5], 0].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("options", [{"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_embedding(options):
    lookup = partial(F.embedding, INDEX.repeat(70).view(7, -1), **options)
    found = assert_right(lookup, values(6, 70), ran="embedding")
    with overridden(across="hardware"), references_on_cpu():
        assert_all_same(with_gradients(lookup, values(6, 70)), found)


def test_max_norm_shrinks_only_long_rows_that_are_used():
    ours, theirs = values(6, 4), values(6, 4)
    with overridden(across="hardware") as ran:
        F.embedding(INDEX, ours, max_norm=2.0)
    F.embedding(INDEX, theirs, max_norm=2.0)
    assert ran["embedding/renorm"] and not torch.equal(ours, values(6, 4))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"include_last_offset": True}, {"sparse": True}], ids=str)
def test_bags(mode, options):
    offsets = torch.tensor([0, 1, 1, 6, 10])
    options = options | {"sparse": False} if mode == "max" else options

    def bags(table, scales=None):
        return F.embedding_bag(INDEX, table, offsets, mode=mode, per_sample_weights=scales, **options)

    assert_right(bags, values(6, 4), *[values(10)] * (mode == "sum"), ran="embedding_bag")


def test_bad_bags_raise_pytorchs_errors():
    with overridden(across="hardware"):
        with pytest.raises(RuntimeError, match="has to be 0"):
            F.embedding_bag(INDEX, values(6, 4), torch.tensor([1, 4]))
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            F.embedding_bag(INDEX, values(5, 4), torch.tensor([0, 4]))


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": torch.tensor([1, 0, 2])},
        {"offsets": torch.tensor([[0, 2, 2, 5], [0, 1, 4, 5], [0, 3, 4, 5]]), "axis": 1, "initial": 0.5},
    ],
    ids=["lengths", "offsets"],
)
def test_segments(reduce, options):
    data = values(3, 5, 2)
    data[1, 1, 0] = 0
    assert_right(lambda x: torch.segment_reduce(x, reduce, **options), data, ran="segment_reduce")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.unfold(1, 4, 3),
        lambda x: F.unfold(x, (4, 3), (1, 2), (1, 0), (2, 3)),
        lambda x: F.fold(x, (4, 7), (3, 3), padding=(1, 0), stride=(2, 1)),
    ],
)
def test_folds(fn):
    assert_right(fn, values(2, 9, 10), ran="fold")
