"""`assert_batch_invariant`. Real kernels round by batch on some CPUs only, so `rounded_by_batch` does on all."""

import copy
import dataclasses
import re
import types
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import samebits
from samebits.testing import assert_batch_invariant
from tests.harness import DEVICES
from tests.recordings import line_of


@torch.library.custom_op("batch_tests::scale", mutates_args=())
def rounded_by_batch(x: torch.Tensor, dim: int) -> torch.Tensor:
    """As a kernel that takes another path for few rows."""
    return x.nextafter(x + 1) if x.shape[dim] < 4 else x.clone()


def failure(fn, batch, **options):
    with pytest.raises(AssertionError) as caught:
        assert_batch_invariant(fn, batch, **options)
    return str(caught.value)


def rows(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds

    def forward(self, x):
        self.logged = x.sum()
        x = (x * 3).transpose(0, 1).reshape(-1, x.shape[-1])
        x = rounded_by_batch(x, 0) if self.rounds else x  # rounds
        return (x + 1).view(3, -1, x.shape[-1]).transpose(0, 1)


def test_rows_that_stand_alone_pass():
    assert_batch_invariant(lambda batch: [batch["x"] * batch["y"]], {"x": rows(3, 20), "y": rows(20)}, dim=-1)


def test_the_first_op_that_rounds_is_named_with_its_module_and_line():
    text = failure(nn.Sequential(Block(False), Block(True), Block(True)), rows(6, 3, 5))
    assert f"test_batches.py:{line_of('rounds')} ran batch_tests.scale.default in Sequential.1, which rounds" in text
    assert "when row 0 is alone" in text and "Confirmed" in text and 'across="batches"' in text


def test_the_earliest_op_is_named_although_another_change_of_batch_shows_a_later_one_first():
    def fn(x):
        return rounded_by_batch(x, 0) * torch.linspace(1, 1 + 1e-6, len(x))[:, None]

    text = failure(fn, rows(6, 4))
    assert "when the batch is reversed" in text.splitlines()[0] and "ran batch_tests.scale.default" in text


def test_an_op_on_one_experts_tokens_is_named_and_not_their_indices():
    def experts(x):
        out = torch.zeros_like(x)
        for expert in (False, True):
            (tokens,) = torch.where((x[:, 0] > 0) == expert)
            out.index_copy_(0, tokens, rounded_by_batch(x[tokens], 0))
        return out

    assert re.search("ran batch_tests.scale.default, which rounds", failure(experts, rows(16, 4)))


@pytest.mark.parametrize(
    ("fn", "when", "op"),
    [
        (lambda x: x - x.amax(0), "is alone", "amax"),
        (lambda x: x.cumsum(0), "reversed", "cumsum"),
        (lambda x: x + (len(x) == 5), "last 5", "add"),
        (lambda x: (x / 9).softmax(0), "", "_softmax"),
        (lambda x: (x @ x.T).remainder(7) @ x, "", "mm"),
        (lambda x: rounded_by_batch(x, 0) + x.roll(1, 0), "reversed", "(roll|add)"),
    ],
)
def test_rows_that_depend_on_the_others_fail_and_the_level_is_not_advised(fn, when, op):
    text = failure(fn, torch.arange(24.0).view(6, 4))
    assert re.search(rf"(?s)Row \d of result changes .*{when}.*ran aten.{op}\..*beyond rounding", text)
    assert "across" not in text


@pytest.mark.parametrize("count", [2, 6])
def test_batch_norm_is_blamed_in_training_although_rounding_comes_first(count):
    norm = nn.BatchNorm1d(4)
    text = failure(lambda x: norm(rounded_by_batch(x, 0)), rows(count, 4))
    assert "batch_norm" in text and "model.eval()" in text and "across" not in text


def test_dropout_is_blamed_and_a_draw_that_all_rows_share_is_not():
    text = failure(lambda x: F.dropout(rounded_by_batch(x, 0)), rows(6, 40))
    assert "draws random numbers" in text and "across" not in text
    assert_batch_invariant(lambda x: x + torch.randn(40), rows(6, 40))
    assert "batch_tests.scale" in failure(lambda x: rounded_by_batch(x + torch.randn(40), 0), rows(6, 40))


def test_composite_ops_are_followed_under_inference_mode():
    @torch.inference_mode()
    def fn(x):
        return rounded_by_batch(F.dropout(x, training=False), 0).T.contiguous().double().T + 1

    text = failure(fn, rows(6, 4))
    assert "ran batch_tests.scale.default, which rounds" in text and "Confirmed" in text


def test_a_call_that_does_not_repeat_is_not_blamed_on_the_batch():
    calls = iter(range(100))
    assert "the batch is not to blame" in failure(lambda x: x + next(calls), rows(4, 2))


def test_no_op_is_named_for_a_change_made_in_numpy():
    text = failure(lambda x: torch.from_numpy(x.numpy() - x.numpy().mean(0)) * 2, rows(4, 2))
    assert "No op could be named" in text


def test_a_change_of_padding_is_followed_through_a_list_of_strings():
    def encode(texts):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor([*text.encode()]) for text in texts], batch_first=True)
        states = rounded_by_batch(tokens[..., None] * torch.arange(1.0, 4.0), 1)
        return states[:, 0].numpy().copy()

    assert "ran batch_tests.scale.default, which rounds" in failure(encode, ["longest", "ab", "cde", "fghij"])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(4), nn.Embedding(4, 4, max_norm=0.5)
        self.code, self.generator = nn.Parameter(torch.ones(4)), torch.Generator().manual_seed(1)
        self.seen, self.calls = [], 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, shift=None):
        self.norm(x.repeat(2, 1))
        self.seen.append(len(x))
        self.calls += 1
        self.total = self.total + 1
        self.code.data = self.code.data * 2
        self.table(torch.arange(4)).sum().backward()
        return x.add_(self.code.detach() + self.total + self.calls + torch.rand((), generator=self.generator))


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_model_the_batch_and_the_generators_are_left_as_they_were(wrapped):
    model, x = Stateful(), rows(4, 4)
    before, rng = copy.deepcopy(model), torch.get_rng_state()
    assert_batch_invariant((lambda x: model(x)) if wrapped else model, x)
    assert samebits.digest(model) == samebits.digest(before) and model.table.weight.grad is None
    assert torch.equal(x, rows(4, 4)) and torch.equal(rng, torch.get_rng_state())
    assert not nn.modules.module._global_forward_pre_hooks


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    shift: np.ndarray


class Shifted(nn.Module):
    def forward(self, x, shift):
        y = x + torch.as_tensor(shift)
        return {"loss": y.sum(), "tokens": y.flatten(0, 1), "state": rounded_by_batch(y, 0).transpose(0, 1)}


@pytest.mark.parametrize(
    ("fn", "pack"),
    [
        (Shifted(), lambda x, shift: (x, shift)),
        (Shifted(), lambda x, shift: UserDict(shift=shift, x=x)),
        (lambda pair: Shifted()(pair.x, pair.shift), Pair),
    ],
)
def test_any_nest_is_taken_and_rows_are_found_in_any_dimension_of_the_result(fn, pack):
    assert "Row 0 of result['state'] changes" in failure(fn, pack(rows(6, 3, 2), rows(6, 1, 1).numpy()))


@pytest.mark.parametrize(
    ("fn", "batch", "message"),
    [
        (torch.neg, torch.ones(1, 3), r"sizes \[1\]"),
        (lambda batch: batch.x * 2, types.SimpleNamespace(x=torch.arange(4.0)), "The batch has sizes"),
        (torch.sum, torch.ones(4, 3), "a result per row"),
        (lambda x: None, torch.ones(4, 3), "nothing to compare"),
        (lambda x: (x, list(x)), torch.ones(4, 3), r"result\[1\]\[3\] .* is missing"),
        (lambda x: (x, x @ x.T), torch.ones(4, 3), r"shape \[3, 3\] for 3"),
    ],
)
def test_what_cannot_be_compared_is_refused(fn, batch, message):
    with pytest.raises(samebits.SamebitsError, match=message):
        assert_batch_invariant(fn, batch)


def test_an_error_for_a_smaller_batch_is_raised_and_is_no_pass():
    with pytest.raises(ZeroDivisionError):
        assert_batch_invariant(lambda x: x + 0 / (len(x) - 1), torch.ones(4, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_product_is_named_and_passes_under_the_level(device):
    with samebits.reproducible(0):
        model, x = nn.Sequential(nn.ReLU(), nn.Linear(2048, 96)).to(device), rows(300, 2048).to(device)
    assert "ran aten.addmm.default in Sequential.1, which rounds" in failure(model, x)
    with samebits.reproducible(0, across="batches"):
        assert_batch_invariant(model, x)
        assert "batch_norm" in failure(model.append(nn.BatchNorm1d(96, device=device)), x)


def test_a_compiled_model_stays_compiled_for_every_batch():
    def backend(graph, _inputs):
        return lambda *inputs: [rounded_by_batch(x, 0) for x in graph(*inputs)]

    model = torch.compile(nn.Sequential(nn.ReLU()), backend=backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            assert "is alone" in failure(model, rows(6, 3, 5))


def test_a_module_with_options_gets_whole_a_batch_that_it_takes_whole():
    class Pair(nn.Module):
        def forward(self, pair, scale=2.0):
            first, second = pair
            return first * second * scale

    class Record(nn.Module):
        def forward(self, batch, mask=None):
            return batch["x"] * batch["mask"]

    class Masked(nn.Module):
        def forward(self, x, mask=None):
            return rounded_by_batch(x * mask, 0)

    x, mask = torch.randn(2, 6, 3)
    assert_batch_invariant(Pair(), (x, mask))
    assert_batch_invariant(Record(), {"x": x, "mask": mask})
    assert "batch_tests" in failure(Masked(), (x, mask))


@pytest.mark.parametrize(("op", "move"), [("flip", lambda x: x.flip(0)), ("roll", lambda x: x.roll(1, 0))])
def test_rows_that_trade_places_are_mixed_and_not_rounded(op, move):
    message = failure(lambda x: 0.7 * x + 0.3 * move(x), torch.randn(6, 4))
    assert f"aten.{op}.default, which makes a row depend on the other rows" in message
