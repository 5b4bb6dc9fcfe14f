"""`gather_by_key` and `assert_in_sync`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import torch
from torch import nn

from samebits import SamebitsError
from samebits.distributed import assert_in_sync, gather_by_key
from tests.harness import DEVICES


def test_results_come_in_the_order_of_their_keys():
    released = threading.Event()

    def work(key):
        assert key or released.wait(30)
        return key, key * key

    with ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(work, key) for key in range(3)]
        finished = []
        for future in as_completed(futures):
            finished.append(future.result())
            released.set()
        expected = [(0, 0), (1, 1), (2, 4)]
        assert finished != expected
        for results in (finished, reversed(futures), {key: threads.submit(pow, key, 2) for key in (2, 0, 1)}):
            assert list(gather_by_key(results).items()) == expected
    keys = [2, 10, "a", b"a", (1, 2), (1, "x"), (1, "x", 0)]
    assert list(gather_by_key(dict.fromkeys(reversed(keys)))) == keys


@pytest.mark.parametrize(
    ("results", "words"),
    [([(1, 1), (1, 2)], "Two results have the key 1"), ([((0.5,), 1)], "the key 0.5"), (["ab"], "as a pair")],
)
def test_bad_results(results, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gather_by_key(results)


def _rollouts(group):
    time.sleep(-group.rank() % 3 / 100)
    mine = [((key % 2, key), torch.tensor(key)) for key in range(7)[group.rank() :: group.size()][::-1]]
    assert len(gather_by_key(mine, local=True)) == len(mine)
    with pytest.raises(*((TypeError,) if group.rank() == 0 else (SamebitsError,)), match="as a pair"):
        gather_by_key(mine if group.rank() else [None], group)
    return [int(value) for value in gather_by_key(mine, group).values()]


@pytest.mark.parametrize("size", [1, 4])
def test_every_rank_gets_every_result(pool, size):
    assert pool.run(_rollouts, size=size) == [[0, 2, 4, 6, 1, 3, 5]] * size


def _drift(group, device):
    torch.manual_seed(0)
    model, rank = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device), group.rank()
    model[0].bias.data[0] = torch.nan
    assert_in_sync(model, group)
    model[1].running_mean.fill_(-0.0 if rank == 0 else 0.0)
    assert_in_sync(model, group, buffers=False)
    if rank == 1:
        model[0].weight.data[2, 1].copy_(model[0].weight.data[2, 1].nextafter(torch.ones((), device=device)))
    if rank == 2:
        model[1].bias, model[1].weight = None, nn.Parameter(model[1].weight.double())
    with pytest.raises(AssertionError) as caught:
        assert_in_sync(model, group)
    return str(caught.value).split("\n  ")


@pytest.mark.parametrize("device", DEVICES)
def test_drift_is_named_by_rank_and_tensor(pool, device):
    expected = [
        "The ranks' models are out of sync:",
        "0.weight differs on rank 2, against ranks 1, 3",
        "1.weight is float64[3], not float32[3], on rank 3, against ranks 1, 2",
        "1.bias is missing on rank 3",
        "1.running_mean differs on rank 1, against ranks 2, 3",
    ]
    assert pool.run(_drift, device, size=3) == [expected] * 3
