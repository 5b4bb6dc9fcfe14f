"""Runs a command so that the user's files are afterwards as they were before. It needs no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.tools._sandbox.running import Finished as Finished
    from samebits.tools._sandbox.running import Sandbox as Sandbox


def __getattr__(name: str) -> Any:
    # `hooks` is imported in the user's processes, which must not get these modules' imports with it.
    if name not in ("Finished", "Sandbox"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from samebits.tools._sandbox import running

    return getattr(running, name)
