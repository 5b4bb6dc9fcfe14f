"""Small calls that between them reach every kernel and branch. All four test tiers run them."""

from tests.cases import causal_conv, coverage, moe, recurrent, sampling, sums, vocabulary  # noqa: F401
from tests.cases.base import CASES, Draw

__all__ = ["CASES", "Draw"]
