"""Whose unseeded randomness gets a seed: the user's own code, and what `samebits.launcher.libraries` lists."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from samebits.launcher import libraries
from samebits.mode.rng import streams

# The parts of the standard library that draw on their caller's behalf. Others make names, such as temporary files'.
_FOR_THE_CALLER = ("collections", "dataclasses", "functools", "random", "statistics", "samebits", "numpy")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def gets_seeds(namespace: Mapping[str, Any]) -> bool:
    """Given a module's globals."""
    return _gets_seeds(namespace.get("__name__"), namespace.get("__file__"))


def caller_gets_seeds() -> bool:
    frame = streams.caller()
    return frame is None or gets_seeds(frame.f_globals)


def is_users(namespace: Mapping[str, Any]) -> bool:
    return _is_users(namespace.get("__name__"), namespace.get("__file__"))


@cache
def _gets_seeds(module: object, file: object) -> bool:
    name = str(module)
    return _is_users(module, file) or name.partition(".")[0] in _FOR_THE_CALLER or libraries.launcher_seeds(name)


@cache
def _is_users(module: object, file: object) -> bool:
    package = str(module).partition(".")[0]
    if package in ("__main__", "__mp_main__", *streams.own_packages) or not isinstance(file, str):
        return True
    if package in libraries.LIBRARIES or package in ("samebits", "numpy"):
        return False
    # The entry of sys.path that the module was found in.
    folder = os.path.abspath(file)
    for _ in range(str(module).count(".") + 1 + (os.path.basename(file) == "__init__.py")):
        folder = os.path.dirname(folder)
    return folder != _STANDARD_LIBRARY and not _holds_installed_packages(folder)


@cache
def _holds_installed_packages(folder: str) -> bool:
    if {"site-packages", "dist-packages"} & set(folder.split(os.sep)):
        return True
    if folder == os.path.abspath(sys.path[0]) or not os.access(folder, os.R_OK) or not os.path.isdir(folder):
        return False
    # As `pip install --target` leaves it. Not through os.listdir, which a recording watches.
    return any(name.endswith(".dist-info") for name in sys.modules["posix"].listdir(folder))
