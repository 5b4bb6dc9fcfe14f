"""Finds the entry for an op."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def _entries() -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = tomllib.loads(files("samebits.catalog").joinpath("ops.toml").read_text("utf-8"))[
        "op"
    ]
    return entries


def entry_for(op: str, sparse: bool) -> dict[str, Any] | None:
    """The entry for an op as a trace names it, such as `aten.scatter_add_.default`."""
    name = ".".join(op.split(".")[:2]).rstrip("_")
    return next((e for e in _entries() if name in e["reached_as"] and e.get("sparse", sparse) == sparse), None)
