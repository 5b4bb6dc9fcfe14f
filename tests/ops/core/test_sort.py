import os

import pytest
import torch

from tests.harness import DEVICES

pytest.importorskip("triton")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("largest", [1, 1023, 1024, 70_000, 2**20 - 1])
def test_sorts_as_torch_does(largest, device, monkeypatch):
    from samebits.ops._core.kernels import sort
    from samebits.ops._core.reference import sort as reference
    from tests.interpreter import hurry

    counts = [1, 4097, 30_001, 1024 * 513, 3_000_001]
    if device == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("the GPU runs this kernel instead")
        counts = [15, 65]
        hurry()
        monkeypatch.setattr(sort, "TILE", 16)
        monkeypatch.setattr(sort, "FEW_RUNS", 2048 if largest % 2 else 8192)
    monkeypatch.delattr(reference, "sort_keys")
    torch.manual_seed(0)
    for count in counts:
        keys = torch.randint(largest + 1, (count,), dtype=torch.int32, device=device)
        keys[::3], keys[count // 3 : count // 3 * 2] = 0, largest
        ordered, order = sort.sort_keys(keys, largest)
        expected = keys.sort(stable=True)
        assert torch.equal(ordered, expected.values) and torch.equal(order.long(), expected.indices)
        if largest < 2**20 - 1:
            from_the_end = (keys.long() - largest - 1).repeat_interleave(2)[None, ::2, None]
            assert all(map(torch.equal, sort.sort_index(from_the_end, largest + 1, True), (ordered, order)))
