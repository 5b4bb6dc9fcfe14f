import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

from samebits._patching import imports

HALF_LOADED = """
from samebits._patching.imports import after_import

seen = []
after_import(__name__, lambda module: seen.append(module.late))
late = "defined"
"""


def test_an_action_waits_for_a_module_that_is_half_loaded(tmp_path, monkeypatch):
    (tmp_path / "half_loaded.py").write_text(HALF_LOADED)
    monkeypatch.syspath_prepend(tmp_path)
    module = import_module("half_loaded")
    assert module.seen == ["defined"]
    assert type(module.__spec__) is ModuleSpec and "half_loaded" not in imports.missed()
    del sys.modules["half_loaded"]
