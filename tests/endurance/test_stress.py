"""stress.py, on a few calls."""

import csv

import pytest
import torch

from samebits.ops._core.calls import forward
from samebits.ops._core.samples import any_shape

pytest.importorskip("triton")
from tests.endurance import stress


def test_a_call_that_varies_or_fails_is_told_from_one_that_repeats(capsys, monkeypatch):
    monkeypatch.setitem(stress.ANY_SHAPE, "noisy", any_shape("", lambda draw: forward(torch.rand, 3)))
    monkeypatch.setitem(stress.ANY_SHAPE, "broken", any_shape("", lambda draw: forward(lambda x: x[5], draw.values(3))))
    common = ["--shapes", "1", "--repeats", "3", "--idle", "index_add integers #0"]
    assert stress.main(common) == 0
    assert "1 calls reached 1 of" in capsys.readouterr().err
    assert stress.main([*common, "noisy"]) == 1
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert {row["call"]: row["outputs"] for row in rows} == {"index_add integers #0": "1", "noisy #0": "3"}
    assert stress.main([*common, "broken"]) == 2
