import os
from importlib import import_module
from pathlib import Path

import pytest

import samebits


@pytest.fixture(autouse=True)
def script(monkeypatch):
    """Imports one of the scripts. Child processes get the same samebits as this one."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", str(Path(samebits.__file__).parents[1]), prepend=os.pathsep)
    return import_module
