"""Nothing public is taken back, and nothing becomes public by accident."""

from unittest import mock

import pytest

import samebits
from samebits.cli import main
from tests.api import surface


def test_nothing_is_removed_or_changed():
    assert surface.broken(surface.stored(), surface.current()) == []


def test_additions_are_deliberate():
    added = sorted(surface.current() - surface.stored())
    assert added == [], "If these are meant to be public for good, run `python -m tests.api.surface`."


def test_a_lost_name_and_a_lost_flag_are_seen():
    run = main.commands["run"]
    with (
        mock.patch.object(samebits, "__all__", [name for name in samebits.__all__ if name != "is_enabled"]),
        mock.patch.object(run, "params", [each for each in run.params if each.name != "like"]),
    ):
        lost = surface.broken(surface.stored(), surface.current())
    assert lost == ["samebits run --like VALUE", "samebits.is_enabled()"]


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, e=(1, 2), c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(function, fits):
    assert surface.extends("f" + surface.parameters(function), "f(a, b=1, *c=2)") == fits
