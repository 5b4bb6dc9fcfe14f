import itertools
import pickle
import sys
from importlib import import_module
from types import ModuleType

import pytest

from samebits._patching import OWNERS, Patcher, inventory

SOURCE = """
from math import floor

class Kind:
    def method(self):
        return ["original"]
"""


@pytest.fixture
def name(tmp_path, monkeypatch):
    """Of a module that can be imported."""
    name = f"patched_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def states(module):
    return [(each.name.removeprefix(module), each.state) for each in inventory() if each.name.startswith(f"{module}.")]


def sign(owner, target, name, signature=None):
    Patcher(owner, "a test").wrap(target, name, lambda original, *args: [signature or owner, *original(*args)])


def test_owners_stack_in_one_order_whichever_came_first():
    for order in itertools.permutations(OWNERS):
        module = ModuleType("stacked")
        module.function = lambda: ["original"]
        for owner in order:
            sign(owner, module, "function")
        sign("mode", module, "function", "later")
        assert module.function() == ["audit", "recorder", "later", "mode", "launcher", "sandbox", "original"]


def test_another_programs_replacement_is_neither_lost_nor_bypassed(name):
    kind = import_module(name).Kind
    sign("recorder", kind, "method")
    kind.method = lambda self: ["theirs"]
    sign("mode", kind, "method")
    assert kind().method() == ["mode", "theirs"]


def test_a_patch_waits_for_its_import_and_then_is_placed_or_has_no_place(name):
    missing = []
    sign("mode", name, "Kind.method")
    Patcher("mode", "a test", if_missing=missing.append).wrap(name, "Kind.gone", print)
    assert states(name) == [(".Kind.method", "waiting"), (".Kind.gone", "waiting")]
    kind = import_module(name).Kind
    assert states(name) == [(".Kind.method", "placed"), (".Kind.gone", "no place")]
    assert kind().method() == ["mode", "original"] and missing == [f"{name}.Kind.gone"]
    assert pickle.loads(pickle.dumps(kind.method)) is kind.method
    with pytest.raises(AttributeError, match="Gone"):
        sign("mode", name, "Gone.method")


def test_a_builtin_still_acts_as_one_under_every_name_that_it_was_imported_by(name, monkeypatch):
    module, user, patch = import_module(name), ModuleType("user"), Patcher("launcher", "a test")
    original = user.alias = module.floor
    monkeypatch.setitem(sys.modules, "user", user)
    patch.wrap_builtin(module, "floor", lambda original, x: (original(x), sys._getframe(2)))
    patch.rebind(module, ["floor"], lambda names: names is vars(user))
    assert user.alias is module.floor is pickle.loads(pickle.dumps(module.floor))
    assert module.floor in {original} and import_module("math").floor is original
    assert type("Holder", (), {"floor": module.floor})().floor(1.5) == (1, sys._getframe())
