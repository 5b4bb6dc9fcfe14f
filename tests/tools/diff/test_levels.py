"""Traces of two levels, and of a release that had none."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

import samebits

OLD = Path(__file__).parents[2] / "formats" / "trace" / "samples" / "v1_a"


class Summed(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.randn(64, 500).sum(1)


def test_the_level_is_named_when_a_data_set_computes_with_it(tmp_path):
    for across in ("runs", "batches"):
        with samebits.reproducible(0, across=across), samebits.record(tmp_path / across):
            [batch.max().item() for batch in DataLoader(Summed())]
    result = samebits.diff(tmp_path / "runs", tmp_path / "batches")
    assert result.causes[0].kind == "setting" and 'across="batches"' in result.causes[0].summary, result


def test_a_setting_that_an_old_trace_lacks_is_no_difference(tmp_path):
    with samebits.record(tmp_path / "new"):
        torch.ones(2).sum().item()
    names = [each.name for each in samebits.diff(OLD, tmp_path / "new").environment]
    assert names and "fused_layers" not in names
