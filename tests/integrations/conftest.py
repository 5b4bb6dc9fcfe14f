import gc
import logging
from functools import cache

import pytest

import samebits
from samebits.mode import machine

packages = cache(machine.packages)


@pytest.fixture(autouse=True)
def own_process_state(tmp_path, monkeypatch):
    """A callback leaves the mode on until the block around it ends."""
    monkeypatch.chdir(tmp_path)
    # Listing the packages, and the Trainer's collection of garbage, take longer than these runs.
    monkeypatch.setattr(machine, "packages", packages)
    gc.freeze()
    logging.disable(logging.WARNING)
    with samebits.reproducible(deterministic=False, threads=1):
        yield
    logging.disable(logging.NOTSET)
    gc.unfreeze()
