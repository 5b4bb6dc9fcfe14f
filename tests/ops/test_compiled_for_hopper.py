"""Tier 3 for sm_90, where every launch of the small samples is compiled."""

import pytest

from tests.ops.test_compiled_code import check

SHARES = 2


@pytest.mark.parametrize("share", range(SHARES))
def test_no_float_atomics_or_inexact_instructions(share):
    check("sm_90", "launches", share, SHARES)
