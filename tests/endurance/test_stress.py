"""benchmarks/stress.py, on a few calls."""

import csv

import pytest
import torch

pytest.importorskip("triton")


def test_a_call_that_varies_or_fails_is_told_from_one_that_repeats(script, capsys, monkeypatch):
    stress = script("stress")
    monkeypatch.setitem(stress.CALLS, "noisy", lambda draw, n: torch.rand(3))
    monkeypatch.setitem(stress.CALLS, "broken", lambda draw, n: draw.values(3)[5])
    common = ["--shapes", "1", "--repeats", "3", "--idle", "index_add integers"]
    assert stress.main(common) == 0
    assert "1 calls reached 1 of" in capsys.readouterr().err
    assert stress.main([*common, "noisy"]) == 1
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert {row["call"]: row["outputs"] for row in rows} == {"index_add integers #0": "1", "noisy #0": "3"}
    assert stress.main([*common, "broken"]) == 2
