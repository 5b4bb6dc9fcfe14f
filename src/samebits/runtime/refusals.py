"""The function with which PyTorch's Python code refuses an op under its flag, before any kernel is reached."""

from collections.abc import Iterable

from torch import _prims_common

from samebits._patching import Patcher
from samebits.runtime import level

# Raises, or warns under `warn_only`, in the words of PyTorch's kernels.
refuse = _prims_common.alert_not_deterministic
_waived: set[str] = set()


def _refuse_unless_served(caller: str) -> None:
    if not (level.current and caller in _waived):
        refuse(caller)


def waive(callers: Iterable[str]) -> None:
    """Let these through under the mode."""
    if not _waived:
        patch = Patcher("mode", "let through the ops that we override")
        patch.set(_prims_common, "alert_not_deterministic", _refuse_unless_served)
    _waived.update(callers)
