import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import samebits
from samebits.errors import FormatError

SAMPLE = Path(__file__).parents[1] / "samples" / "rng_state_v1.pt"


def draw():
    # One normal draw leaves its twin cached, which the state must carry.
    return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("bit_generator", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_a_saved_state_continues_the_streams(bit_generator):
    with samebits.reproducible(1):
        np.random.set_bit_generator(bit_generator(1))
        draw()
        state = through_a_file(samebits.rng_state())
        expected = [draw(), draw()]
        assert [draw(), draw()] != expected
        samebits.set_rng_state(state)
        assert [draw(), draw()] == expected
    assert type(np.random.get_bit_generator()) is np.random.MT19937


def test_the_stored_sample_fixes_the_format():
    """The sample was saved under seed 2024, after one `draw()`."""
    sample = torch.load(SAMPLE, weights_only=True)
    with samebits.reproducible(2024):
        draw()
        now = samebits.rng_state()
        expected = draw()
        assert set(sample) == set(now) - {"datasets"} and sample["format_version"] == now["format_version"]
        samebits.set_rng_state(sample | {"gpus": now["gpus"]})
        assert draw() == expected


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: torch.get_rng_state(), "Tensor is not an RNG state"),
        (lambda s: s | {"format_version": 2}, "format_version is 2.*Upgrade"),
        (lambda s: {k: v for k, v in s.items() if k != "numpy"}, "numpy is missing"),
        (lambda s: s | {"gpus": {"cuda:99": s["torch"]}}, r"saved with the GPUs \['cuda:99'\]"),
        (lambda s: s | {"rank": 1}, "saved by rank 1, but this is rank 0"),
        (lambda s: s | {"torch": s["torch"][:10]}, "damaged"),
        (lambda s: s | {"numpy": s["numpy"] | {"bit_generator": "PCG64"}}, "other kinds of generator"),
        (lambda s: s | {"numpy": s["numpy"] | {"state": s["numpy"]["state"] | {"pos": 10**6}}}, "position is 1000000"),
        (lambda s: s | {"numpy": nested(100)}, "limit of 16 levels"),
    ],
)
def test_a_mismatch_is_loud_and_changes_nothing(change, message):
    with samebits.reproducible(1):
        bad = change(samebits.rng_state())
    with samebits.reproducible(2):
        expected = draw()
    with samebits.reproducible(2):
        with pytest.raises(FormatError, match=message):
            samebits.set_rng_state(bad)
        assert draw() == expected
