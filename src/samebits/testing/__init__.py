"""Assertions about repeatability. They load on first use, since pytest imports this package in every project."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.testing.assertions import assert_batch_invariant, assert_reproducible, assert_resumable

__all__ = ["assert_batch_invariant", "assert_reproducible", "assert_resumable"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'samebits.testing' has no attribute {name!r}")
    return getattr(import_module("samebits.testing.assertions"), name)
