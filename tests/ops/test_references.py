"""Tier 1: the references, reached through the overrides, against float64 and the golden digests."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from samebits.version import NUMERICS_VERSION
from tests.harness import digest, overridden
from tests.samples import SMALL, golden, golden_place, is_portable, label, path, run

each_sample = pytest.mark.parametrize("sample", SMALL, ids=label)


@pytest.fixture(autouse=True)
def one_thread():
    """On one thread PyTorch writes duplicates in order, which makes it the oracle for "the last wins"."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@each_sample
def test_matches_pytorch_in_float64(sample):
    with overridden(across=sample.across) as ran:
        ours = run(sample)
    # Picking rows has no reference but PyTorch itself.
    # The single launch stands in for either of two references.
    references = (path(sample).replace("/small", f"/{name}") for name in ("segment", "last_write"))
    assert any(ran[name] for name in references) or path(sample).endswith("/rows")
    exact = run(sample, wide=True)
    if not (ours.is_floating_point() or ours.is_complex()):
        assert torch.equal(ours, exact)
        return
    info, wide = torch.finfo(ours.dtype), ours.to(exact.dtype)
    scale = float(exact[exact.isfinite()].abs().max())
    # Half types get half an ulp for their one rounding. The rest is what the accumulator may lose.
    lost = 16 * min(info.eps, torch.finfo(torch.float32).eps) * scale
    torch.testing.assert_close(wide, exact, rtol=info.eps / 2, atol=lost + info.tiny * info.eps, equal_nan=True)
    if not ours.is_complex():
        zero = exact == 0
        assert torch.equal(wide[zero].signbit(), exact[zero].signbit())


@pytest.mark.parametrize("sample", [sample for sample in SMALL if is_portable(sample)], ids=label)
def test_golden_digest(sample):
    with overridden(across=sample.across):
        assert digest(run(sample)) == golden(sample), "bits changed: raise NUMERICS_VERSION"


def test_golden_digests_belong_to_this_numerics_version():
    places = [golden_place(sample) for sample in SMALL if is_portable(sample)]
    tests = Path(__file__).parents[1]
    for file in (tests / "golden.json", *tests.glob("golden/*.json")):
        stored = json.loads(file.read_text())
        assert stored["numerics_version"] == NUMERICS_VERSION
        keys = sorted(key for place, key in places if place == file)
        assert keys == sorted(key for key in stored["digests"] if find_spec("torchvision") or "roi_" not in key)
