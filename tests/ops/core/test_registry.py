"""Declaring an override: its forms, its level, and how it meets other overrides."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import samebits
from samebits.mode import overrides
from samebits.ops._core import registry
from samebits.ops._core.forms import forms_of
from samebits.ops._core.native import native
from samebits.runtime import dispatch, level, operators, usage
from samebits.runtime.level import Level
from samebits.runtime.plans import launcher
from tests.harness import overridden

_names = itertools.count()


@pytest.fixture
def op(monkeypatch):
    """A new op that doubles, with an in-place and an `out=` form. What a test declares is for it alone."""
    with samebits.reproducible(across="batches"):
        pass
    # Another library's op would be refused at that level.
    monkeypatch.setattr(operators, "takes_tensors", lambda name: False)
    monkeypatch.setattr(registry, "_overrides", [])
    monkeypatch.setattr(registry, "_guards", [])
    monkeypatch.setattr(overrides, "_installed", set())
    monkeypatch.setattr(dispatch, "_stacks", {})
    monkeypatch.setattr(launcher, "_fronts", {})
    name = f"doubled{next(_names)}"
    with torch.library._scoped_library("tests", "FRAGMENT") as library:
        for schema, kernel in {
            f"{name}(Tensor self) -> Tensor": lambda x: 2 * x,
            f"{name}_(Tensor(a!) self) -> Tensor(a!)": lambda x: x.mul_(2),
            f"{name}.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)": lambda x, out: torch.mul(x, 2, out=out),
        }.items():
            library.define(schema)
            library.impl(schema.partition("(")[0], kernel, "CPU")
        yield name
        launcher.remove_all()
        dispatch._libraries.pop("tests")._destroy()


def declare(op, function, **options):
    registry.implements(f"tests::{op}", devices=("CPU",), **options)(function)


@pytest.mark.parametrize("declared", ["", "_"])
def test_one_declaration_serves_every_form(op, declared):
    declare(op + declared, lambda x: (x.mul_(3) if declared else 3 * x, "thrice"))
    functional, in_place = getattr(torch.ops.tests, op), getattr(torch.ops.tests, f"{op}_")
    x, out = torch.ones(2), torch.empty(0)
    with overridden() as ran:
        assert functional(x).tolist() == [3, 3] and x.tolist() == [1, 1]
        assert functional.out(x, out=out) is out and out.tolist() == [3, 3] and x.tolist() == [1, 1]
        assert in_place(x) is x and x.tolist() == [3, 3]
    assert ran[f"{op}/thrice"] == 3
    assert functional(x).tolist() == [6, 6]


def test_a_level_is_registered_when_entered_and_falls_back_on_those_below(op):
    declare(op, lambda x: (3 * x, "runs") if len(x) < 3 else None)
    declare(op, lambda x: (4 * x, "batches") if len(x) < 2 else None, across="batches")

    def factors():
        return [getattr(torch.ops.tests, op)(torch.ones(size))[0].item() for size in (1, 2, 3)]

    with samebits.reproducible():
        level.current = Level.HARDWARE
        assert factors() == [3, 3, 2]
        overrides.install(Level.BATCHES)
        assert factors() == [4, 3, 2]
        level.current = Level.RUNS
        assert factors() == [3, 3, 2]
    assert factors() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore:put_ does not have")
@pytest.mark.parametrize(("reach", "calls"), [(lambda function, *args: function(*args), 1), (native, 0)])
def test_an_override_reaches_another_unless_it_asks_for_pytorchs(op, reach, calls):
    declare(op, lambda x: (reach(torch.put, x, torch.tensor([0]), x[1:]), "put"))
    with overridden(warn_only=True) as ran:
        assert getattr(torch.ops.tests, op)(torch.tensor([1.0, 2.0])).tolist() == [2, 2]
    assert (ran[op], ran["put"]) == (1, calls)


def test_an_override_is_reached_through_a_dispatch_mode():
    before = usage.ran()
    with samebits.reproducible(across="batches"), FlopCounterMode(display=False):
        torch.ones(2, 3) @ torch.ones(3, 2)
    assert (usage.ran() - before)["mm"] == 1


def test_the_audit_stays_outside_the_mode_whichever_came_first(op):
    dispatch.override(f"tests::{op}", "CPU", lambda below: lambda *args: below(*args) + 10, "audit")
    declare(op, lambda x: (3 * x, "thrice"))
    with samebits.reproducible():
        assert getattr(torch.ops.tests, op)(torch.ones(1)).item() == 13


def test_every_declaration_names_an_op_that_has_a_kernel():
    pytest.importorskip("torchvision")
    for override in registry.overrides():
        assert dispatch.forms(override.schema), override.schema
        if torch.backends.cuda.is_built() and "::" not in override.schema:
            assert all(list(forms_of(override, layout + override.devices[0])) for layout in override.layouts), (
                override.schema
            )


def test_compiled_code_is_kept_for_each_level(monkeypatch):
    compiled = []
    function = torch.compile(lambda x: x + 1, backend=lambda graph, _: compiled.append(level.current) or graph)
    with samebits.reproducible(), monkeypatch.context() as patched:
        for each in (Level.RUNS, Level.BATCHES, Level.RUNS, Level.BATCHES):
            patched.setattr(level, "current", each)
            function(torch.ones(1))
    assert compiled == [Level.RUNS, Level.BATCHES]
