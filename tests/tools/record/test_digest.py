import importlib.util

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import samebits
from samebits.ops.digest.reference.digest import CHUNK, MASK, digest_at
from samebits.tools.record.hashing import Hasher, Page, resolved
from tests.harness import DEVICES

SIZES = [1, 7, 8, 9, 1023, 1024, 1025, 2048, 5000, 4 * 1024 + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 777]


def random_bytes(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("size", SIZES)
def test_the_hash_is_the_documented_sum_of_xxh3(size):
    x = random_bytes(size)
    padded = x.numpy().tobytes() + bytes(-size % 1024)
    chunks = [padded[at : at + CHUNK] for at in range(0, len(padded), CHUNK)]
    expected = sum(xxhash.xxh3_64_intdigest(chunk) * (2 * at + 1) for at, chunk in enumerate(chunks)) % 2**64
    assert digest_at(x.data_ptr(), size) == expected


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("device", DEVICES)
def test_the_kernel_matches_the_reference(device):
    from samebits.ops.digest.kernels import digest

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    slots, keys = torch.zeros(len(SIZES), dtype=torch.int64, device=device), digest.key_table(torch.device(device))
    data = [random_bytes(size) for size in SIZES]
    moved = [x.to(device) for x in data]
    for slot, x in enumerate(moved):
        digest.adder(slots, keys)(x.data_ptr(), len(x), slot)
    assert [value & MASK for value in slots.tolist()] == [digest_at(x.data_ptr(), len(x)) for x in data]


@given(st.integers(1, 3 * CHUNK), st.data())
def test_any_single_bit_counts(size, data):
    x = random_bytes(size)
    before = samebits.digest(x)
    x[data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert samebits.digest(x) != before


def test_what_sums_and_norms_miss_counts():
    x = torch.randn(4, CHUNK // 4)
    values = [x, -x, x.flip(0), x.flip(1), x.view(-1), x.view(torch.int32), x.double(), x.to_sparse()]
    values += [torch.zeros(8), torch.ones(8), -torch.zeros(8), torch.zeros(9), torch.zeros(0), torch.zeros(0, 2)]
    values += [[x], (x,), {"a": x}, {"b": x}, [x, -x], [-x, x], 1, 1.0, "1", None, np.ones(8, np.float32)]
    assert len({samebits.digest(value) for value in values}) == len(values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.bool, torch.int64])
def test_strides_and_devices_do_not_count(dtype, device):
    base = (torch.randn(37, 301) * 3).to(dtype)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::3], lambda x: x[2].expand(4, -1)):
        assert samebits.digest(view(base.to(device)).conj()) == samebits.digest(view(base).conj().clone().contiguous())


def test_digests_are_the_same_in_every_release():
    x = torch.arange(100_000, dtype=torch.int32).view(100, -1)
    assert samebits.digest(x) == "124f3f74ff90c186acdce2fa37ec665d"
    assert (
        samebits.digest({"x": [x.float(), 3, 0.5], "name": "a", "nan": torch.tensor(torch.nan)})
        == "17bc522187a3717f50cd2a1eee07c38a"
    )


def test_modules_and_state_dicts():
    models = [torch.nn.BatchNorm1d(3) for _ in range(2)]
    for view in (lambda model: model, lambda model: model.state_dict()):
        assert samebits.digest(view(models[0])) == samebits.digest(view(models[1]))
        models[1].running_mean[1] += 1
        assert samebits.digest(view(models[0])) != samebits.digest(view(models[1]))
        models[1].reset_running_stats()


def test_what_cannot_be_read_is_refused():
    with pytest.raises(samebits.SamebitsError, match=r"value\['x'\], a meta tensor"):
        samebits.digest({"x": torch.ones(2, device="meta")})


@pytest.mark.gpu
def test_on_a_gpu_hashing_runs_the_kernel_and_does_not_wait():
    x, hasher = torch.randint(256, (2**31 + 5,), dtype=torch.uint8, device="cuda"), Hasher()
    hasher.values(x[:16])
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = [hasher.values(x), hasher.values(x), hasher.values(x[3:5000])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    hasher.wait()
    assert all(isinstance(digest[0], Page) for digest in pending)
    host = x.cpu()
    assert resolved(pending) == [digest_at(host.data_ptr(), len(x))] * 2 + [digest_at(host.data_ptr() + 3, 4997)]
