"""Reads the catalog, and finds the entries for a name."""

import csv
import difflib
import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from samebits.catalog.model import PROMISES, Cost, Entry
from samebits.errors import SamebitsError

_NAMESPACES = {"torch", "nn", "functional", "f", "tensor", "ops", "aten", "torchvision", "attention", "flex_attention"}
_OVERLOAD = re.compile(r"(\b(?:aten|torchvision)\.(?!ops\.)\w+)\.\w+$")


class UnknownOpError(SamebitsError, LookupError):
    """The catalog has no entry for a name."""


def _read(name: str) -> str:
    return files("samebits.catalog").joinpath(name).read_text("utf-8")


@cache
def _rows() -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = tomllib.loads(_read("ops.toml"))["op"]
    return rows


@cache
def entries() -> tuple[Entry, ...]:
    """Every entry of the catalog."""
    measured = {
        row["workload"]: Cost(workload=row["workload"], ratio=float(row["ratio"]), measured_on=row["measured_on"])
        for row in csv.DictReader(_read("costs.csv").splitlines())
    }
    return tuple(
        Entry(
            name=row["name"],
            functions=tuple(row["functions"]),
            reached_as=tuple(row["reached_as"]),
            by_default=row.get("by_default", "varies"),
            why=row["why"],
            flag=row["flag"],
            under_mode=row.get("under_mode", "repeats"),
            owner=row["owner"],
            path=row["path"],
            promises=tuple(PROMISES[number - 1] for number in row["promises"]),
            costs=tuple(measured.get(name, Cost(workload=name)) for name in row.get("workloads", ())),
        )
        for row in _rows()
    )


def find(name: str) -> tuple[Entry, ...]:
    """The entries for one of the catalog's own names, a public function or an ATen op. One of that name comes first.

    Raises:
        LookupError: If there is none, which says nothing about the op. It is a `SamebitsError` too.
    """
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; give it as text, such as find('F.interpolate')")
    key = _key(name)
    found = [entry for entry in entries() if key in map(_key, _names(entry))]
    if found:
        return tuple(sorted(found, key=lambda entry: _key(entry.name) != key))
    near = _near(key)
    raise UnknownOpError(
        f"the catalog has no entry for {name!r}, which doesn't mean that it repeats. "
        + (f"Did you mean {' or '.join(near)}? " if near else "")
        + "`samebits catalog` lists the entries, and samebits.probe(fn, *args) tests any call."
    )


def _names(entry: Entry) -> tuple[str, ...]:
    return entry.name, *entry.functions, *entry.reached_as


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    """Makes one of `nn.MaxPool3d` and `F.max_pool3d`, and of `aten::put_` and `torch.ops.aten.put.default`."""
    *path, last = _OVERLOAD.sub(r"\1", name.strip().removesuffix("()").replace("::", ".")).lower().split(".")
    return ".".join([*(part for part in path if part not in _NAMESPACES), last.replace("_", "")])


def _near(key: str) -> list[str]:
    spelt: dict[str, str] = {}
    for entry in entries():
        for name in _names(entry):
            spelt.setdefault(_key(name), name)
    close = difflib.get_close_matches(key, spelt, cutoff=0.75)
    return [spelt[each] for each in close or [each for each in spelt if len(key) > 2 and key in each][:3]]


def entry_for(op: str, sparse: bool) -> dict[str, Any] | None:
    """Why an op varies by default and what to do, by its name in a trace, such as `aten.scatter_add_.default`."""
    name = ".".join(op.split(".")[:2]).rstrip("_")
    for row, entry in zip(_rows(), entries(), strict=True):
        if name in entry.reached_as and entry.by_default == "varies" and row.get("sparse", sparse) == sparse:
            return {"name": entry.name, "reached_as": [*entry.reached_as], "why": entry.why, "remedy": _remedy(entry)}
    return None


def _remedy(entry: Entry) -> str:
    if entry.owner == "none":
        return entry.path
    ours = entry.owner == "samebits"
    return "samebits has a kernel for it." if ours else "Under the mode it takes PyTorch's deterministic path."
