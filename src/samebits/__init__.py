"""Make PyTorch runs repeat bit for bit, at full speed.

Names load on first use, so importing samebits imports no torch and changes nothing in the process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samebits.errors import SamebitsError as SamebitsError
from samebits.errors import SamebitsWarning as SamebitsWarning
from samebits.version import __version__ as __version__

if TYPE_CHECKING:
    from samebits import ops as ops
    from samebits.mode.scope import reproducible as reproducible

_HOMES: dict[str, str] = {
    "reproducible": "samebits.mode.scope",
}

__all__ = ["SamebitsError", "SamebitsWarning", "ops", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("samebits.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
