"""Masks with hidden keys between visible ones, which the GPU serves from lists of keys."""

from math import inf, nan
from unittest import mock

import pytest
import torch

from samebits.ops._core.native import native
from tests.harness import assert_same_bits, kernels_on_cpu
from tests.ops.attention.arrangements import Sequence, attend, exact
from tests.ops.attention.test_invariant import BF16, F16, F32, across_batches, assert_close

chunks = pytest.importorskip("samebits.ops.attention.kernels.chunks")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """AMD's are the quickest in the interpreter."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("samebits.ops.attention.kernels.forward.ROCM", True)


def operands(queries, call):
    """What each `tl.dot` is given. The interpreter's doesn't add in groups as tensor cores do, so results say less."""
    seen, dot = [], chunks._dot

    def record(*args):
        left, right, total = (x.handle.data for x in args[:3])
        # The tile's other rows are idle.
        seen.append([x.tobytes() for x in (left[:queries], right, total[:queries])])
        return dot(*args)

    with mock.patch.object(chunks, "_dot", record), kernels_on_cpu(), across_batches():
        call()
    return seen


@interpreted
@pytest.mark.parametrize(("queries", "biased"), [(1, False), (9, False), (2, True)])
def test_products_get_the_operands_of_a_call_without_holes(queries, biased):
    sequence = Sequence("cpu", F16, 70, 1, 1, biased=biased)
    query, key, value = sequence.inputs
    kept = sequence.draw(70) > -0.5
    kept[-queries:] = True
    query, mask = query[:, :, -queries:], sequence.mask()[..., -queries:, :]
    holed = mask.masked_fill(~kept, -inf if biased else False)
    expected = operands(queries, lambda: attend(query, key[:, :, kept], value[:, :, kept], mask[..., kept]))
    # Three products for each of two chunks, in a single pass.
    assert len(expected) == 6
    assert operands(queries, lambda: attend(query, key, value, holed)) == expected


def check_each_query_alone(sequence, mask, rows):
    """Against calls that have only the query's visible keys."""
    query, key, value = sequence.inputs
    out, heads = attend(query[:, :, -mask.shape[2] :], key, value, mask), sequence.heads
    for at, row in enumerate(rows):
        head, shared = at % heads, at % heads * sequence.key_heads // heads
        own = mask.expand(-1, heads, -1, -1)[0, head, row]
        kept = own if own.dtype == torch.bool else own > -5000
        inputs = query[:, [head], None, row], key[:, [shared]][:, :, kept], value[:, [shared]][:, :, kept]
        assert_same_bits(attend(*inputs, own[kept][None])[0, 0, 0], out[0, head, row])
    return out


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 6])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_any_mask_gives_the_bits_of_the_visible_keys_alone(dtype, heads):
    sequence = Sequence("cuda", dtype, 2500, 6, 2, 64)
    causal = sequence.visible[-150:]
    for visible in sequence.draw(1, heads, 150, 2500) > 0, (sequence.draw(1, heads, 1, 2500) > 0) & causal:
        bias = sequence.draw(*visible.shape)
        for mask in visible, sequence.mask(visible, bias), sequence.mask(visible, fill=-10000):
            with across_batches():
                out = check_each_query_alone(sequence, mask, range(-150, 0, 7))
            assert_close(out, exact(sequence.query[:, :, -150:], *sequence.inputs[1:], mask))


@interpreted
def test_heads_with_holes_of_their_own_and_a_nan_that_only_some_see():
    sequence = Sequence("cpu", F32, 50, 2, 1)
    visible = (sequence.draw(1, 2, 1, 50) > -0.5) & sequence.visible[-3:]
    visible[0, 0, -1, -1], visible[0, 1, :, -1], sequence.value[0, 0, -1] = True, False, nan
    with kernels_on_cpu(), across_batches():
        out = check_each_query_alone(sequence, visible, [-2, -1])
    assert out.isnan().any(-1)[0].tolist() == [[False, False, True], [False] * 3]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_faint_key_counts_if_its_score_makes_up_for_its_bias(device):
    query, key, value = Sequence(device, F32, 40, 1, 1, 64).inputs
    query, mask = torch.zeros_like(query[:, :, :3]), query.new_zeros(3, 40)
    mask[:, [0, 1, 20, 39]] = -10000
    for row, place in enumerate([1, 20, 39]):
        query[0, 0, row, row], key[0, 0, place, row] = 8, 20000
    mask[0, 7] = -inf
    with kernels_on_cpu(), across_batches():
        assert_close(attend(query, key, value, mask), native(exact, query, key, value, mask))
