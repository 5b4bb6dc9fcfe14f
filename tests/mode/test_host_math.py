"""Across hardware, schedules don't follow the C library's last bits."""

import ast
import inspect
import math
from decimal import Decimal, localcontext
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import samebits
from samebits.mode.optimizers import host_math

SCHEDULES = {
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=30),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7, T_mult=2),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=1.0, total_steps=31),
    "polynomial": partial(lr_scheduler.PolynomialLR, total_iters=40, power=0.9),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1.0, mode="exp_range", gamma=0.99),
}


def rates(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3, momentum=0.9)
    schedule = SCHEDULES[name](optimizer)
    return [optimizer.step() or schedule.step() or schedule.get_last_lr()[0] for _ in range(30)]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_keeps_its_values_and_asks_no_c_library(name, monkeypatch):
    usual, asked = rates(name), []
    with samebits.reproducible(across="hardware"):
        assert (ours := rates(name)) == pytest.approx(usual, rel=1e-12)
        rounded, cos = host_math._rounded, math.cos
        monkeypatch.setattr(host_math, "_rounded", lambda *call: asked.append(call) or rounded(*call))
        monkeypatch.setattr(math, "cos", lambda x: math.nextafter(cos(x), 0))
        assert rates(name) == ours and asked
    if name in ("cosine", "restarts", "one cycle"):
        assert rates(name) != usual


def test_powers_are_correctly_rounded_and_keep_pythons_types_and_errors():
    with localcontext(prec=60):
        for base, exponent in [(0.999, 1234), (0.96, 0.028), (7, 0.5), (5**0.5, 2), (-0.3, 3), (3.0, -0.8)]:
            assert host_math.power(base, exponent) == float(Decimal(base) ** Decimal(exponent))
    assert host_math.power(2, 70) == 2**70 and host_math.power(0.0, 0.5) == 0
    with pytest.raises(ZeroDivisionError):
        host_math.power(0.0, -1)


def test_every_power_of_this_releases_schedulers_is_listed():
    def has_power(node):
        return any(isinstance(each, ast.Pow) for each in ast.walk(node))

    classes = [x for x in ast.parse(inspect.getsource(lr_scheduler)).body if isinstance(x, ast.ClassDef)]
    found = {f"{owner.name}.{x.name}" for owner in classes for x in owner.body if has_power(x)}
    # Powers of 2, and of integers.
    exact = {"CyclicLR._triangular2_scale_fn", "CosineAnnealingWarmRestarts.step"}
    assert found - exact == set(host_math.WITH_POWERS[lr_scheduler.__name__].split())
