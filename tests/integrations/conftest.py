import logging

import pytest

import samebits


@pytest.fixture(autouse=True)
def own_process_state(tmp_path, monkeypatch):
    """A callback leaves the mode on until the block around it ends."""
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.WARNING)
    with samebits.reproducible(deterministic=False, threads=1):
        yield
    logging.disable(logging.NOTSET)
