"""Tier 3 for sm_90, where every launch of the typical samples is compiled. `make compile` takes them all."""

import pytest

from tests.ops.test_compiled_code import check


@pytest.mark.timeout(1200)
def test_no_float_atomics_or_inexact_instructions(pytestconfig):
    check("sm_90", {"sm_90": "typical"}, pytestconfig)
