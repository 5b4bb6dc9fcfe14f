import copy
import random
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import samebits
from samebits.distributed import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    assert_in_sync,
    clip_grad_norm_,
    collectives,
    vocab_parallel_cross_entropy,
)
from samebits.distributed.layout import part
from tests.distributed.pool import Pool
from tests.distributed.values import same_bytes
from tests.harness import DEVICES, counting

VOCABULARY = 23


def language_model(device):
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, 10, padding_idx=20), nn.Linear(10, 31), nn.GELU(), nn.Linear(31, 10)
    tokens, targets = torch.randint(VOCABULARY, (2, 3, 7))
    tokens[0, 0], targets[0, 1] = 20, -100
    return (
        nn.Sequential(*layers, nn.Linear(10, VOCABULARY, bias=False)).to(device),
        tokens.to(device),
        targets.to(device),
    )


def sharded(whole, group, **options):
    up, down = ColumnParallelLinear(whole[1], group, **options), RowParallelLinear(whole[3], group, **options)
    head = ColumnParallelLinear(whole[4], group, **options)
    return nn.Sequential(VocabParallelEmbedding(whole[0], group), up, whole[2], down, head)


def _against_float64(group, device):
    whole, tokens, targets = language_model(device)
    model = sharded(whole, group, chunks=3)
    assert same_bytes(model[0](tokens), whole[0](tokens))
    loss = vocab_parallel_cross_entropy(model(tokens), targets, VOCABULARY, group)
    expected = cross_entropy(whole.double()(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    expected.backward()
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(whole.parameters(), 0.1).float())
    for name, weight in model.named_parameters():
        gradient = whole.get_parameter(name).grad.float()
        if name != "3.bias":
            shard = model[int(name[0])].shard
            gradient = gradient.narrow(int(name == "3.weight"), shard.start, len(shard))
        torch.testing.assert_close(weight.grad, gradient, atol=1e-7, rtol=1e-5)
    assert_in_sync(model, group)
    return loss.item(), samebits.digest(model[3].bias.grad)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_sharded_model_is_the_whole_one(pool, size, device):
    assert len(set(pool.run(_against_float64, device, size=size))) == 1


def _overlap(group, device):
    whole, tokens, targets = language_model(device)
    delays, start, digests = random.Random(group.rank()), collectives.start, {}
    for half in (False, True):
        for overlap in (False, True):
            model, calls = sharded(whole, group, overlap=overlap), []

            def delayed(reductions, group, async_op, calls=calls):
                time.sleep(delays.random() / 500)
                calls.append(async_op)
                return start(reductions, group, async_op)

            with mock.patch.object(collectives, "start", delayed), torch.autocast(device, torch.bfloat16, half):
                logits = model(tokens)
                vocab_parallel_cross_entropy(logits, targets, VOCABULARY, group).backward()
            assert sum(calls) == 3 * 4 * overlap and logits.dtype == (torch.bfloat16 if half else torch.float32)
            digests[half, overlap] = samebits.digest([logits.detach(), *model.parameters()])
        assert digests[half, False] == digests[half, True]
    assert digests[False, True] != digests[True, True]


@pytest.mark.parametrize("device", DEVICES)
def test_overlap_changes_no_bit(pool, device):
    pool.check(_overlap, device, size=3)


def _cross_entropy(group, device):
    shard = part(VOCABULARY, group.size(), group.rank())
    torch.manual_seed(0)
    plain, targets = torch.randn(6, VOCABULARY) * 3 + 1000, torch.tensor([22, 8, 9, 15, 12, 9], device=device)
    masked = plain.index_fill(1, torch.arange(8), -torch.inf)
    for logits, options in [
        (plain, {"reduction": "none", "ignore_index": 9}),
        (plain - 1000, {"reduction": "sum", "label_smoothing": 0.2}),
        (masked, {}),
        ((plain - 1000).bfloat16(), {}),
        (plain.double(), {"label_smoothing": 1.0}),
    ]:
        mine = logits[:, shard.start : shard.stop].to(device, copy=True).requires_grad_()
        whole = logits.to(device, torch.float64, copy=True).requires_grad_()
        with counting() as ran:
            loss = vocab_parallel_cross_entropy(mine, targets, VOCABULARY, group, **options)
        assert ran["all_reduce"] == 2
        expected = cross_entropy(whole, targets, **options)
        for each in (loss, expected):
            each.square().sum().backward()
        torch.testing.assert_close(loss, expected.to(loss.dtype))
        torch.testing.assert_close(mine.grad, whole.grad[:, shard.start : shard.stop].to(mine.dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_cross_entropy_options_masks_and_large_logits(pool, device):
    pool.check(_cross_entropy, device, size=3)


@pytest.mark.gpu
def test_nccl_with_one_rank():
    with Pool(1, "nccl") as alone:
        assert alone.run(_against_float64, "cuda")[0][0] > 0
        alone.check(_overlap, "cuda")
        alone.check(_cross_entropy, "cuda")


def _edges(group):
    whole, tokens, targets = language_model("cpu")
    model = sharded(whole, group)
    logits = model(tokens)
    assert model(tokens[:0]).shape == (0, *logits.shape[1:])
    torch.testing.assert_close(copy.deepcopy(model)(tokens[0, 3]), logits[0, 3])
    for error, words, call in [
        (IndexError, "token 23 is outside", lambda: model(torch.tensor([23]))),
        (IndexError, "target -1 is outside", lambda: vocab_parallel_cross_entropy(logits, targets * 0 - 1, 23, group)),
        (ValueError, r"must be \[3, 7, 15\]", lambda: vocab_parallel_cross_entropy(logits, targets, 30, group)),
        (ValueError, "'max'", lambda: vocab_parallel_cross_entropy(logits, targets, 23, group, reduction="max")),
        (ValueError, r"got the shape \[31\]", lambda: model[3](torch.ones(31))),
        (ValueError, "1 rows or columns among 2", lambda: ColumnParallelLinear(nn.Linear(3, 1), group)),
        (TypeError, "not a int", lambda: RowParallelLinear(3, group)),
        (RuntimeError, "max_norm", lambda: VocabParallelEmbedding(nn.Embedding(4, 4, max_norm=1), group)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_edges_and_bad_calls(pool):
    pool.check(_edges, size=2)
