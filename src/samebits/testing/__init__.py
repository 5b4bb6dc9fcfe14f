"""Assertions about repeatability. They load on first use, since pytest imports this package in every project."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.testing.assertions import assert_reproducible, assert_resumable
    from samebits.testing.batches import assert_batch_invariant

__all__ = ["assert_batch_invariant", "assert_reproducible", "assert_resumable"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'samebits.testing' has no attribute {name!r}")
    module = "batches" if name == "assert_batch_invariant" else "assertions"
    return getattr(import_module(f"samebits.testing.{module}"), name)
