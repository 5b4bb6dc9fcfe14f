import pytest
import torch

import samebits


@pytest.fixture
def diff_of(tmp_path):
    """Records `run(False)` and `run(True)` from one seed."""

    def diff(run, level="op"):
        for second in (False, True):
            torch.manual_seed(0)
            with samebits.record(tmp_path / str(second), level=level):
                run(second)
        return samebits.diff(tmp_path / "False", tmp_path / "True")

    return diff
