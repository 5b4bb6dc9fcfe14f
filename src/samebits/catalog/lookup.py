"""Reads the catalog from each family's `ops/<family>/catalog.toml`, and finds the entries for a name.

A table's keys are the fields of `Entry`, with `promises` by number. `sparse` limits `reached_as` to calls with a sparse
operand. `bench.AREA."NAME"` is the target of a row of `samebits bench`, and makes that row one of the entry's costs.
An op that `across="batches"` overrides has a table `[batches.NAME]`, whose `why` says why a row depends on its batch.
One that `across="hardware"` overrides has a table `[hardware.NAME]`.
"""

import csv
import difflib
import re
import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from samebits.catalog import grouping
from samebits.catalog.grouping import Group
from samebits.catalog.model import PROMISES, Cost, Entry
from samebits.errors import SamebitsError, SettingError

_PACKAGE = Path(__file__).parents[1]
_DEFAULTS = tomllib.loads("""
owner = "samebits"
by_default = "varies"
under_mode = "repeats"
reached_as = []
promises = [1]
bench = {}
""")
LEVELS = ("runs", "batches", "hardware")
_NAMESPACES = {"torch", "nn", "functional", "f", "tensor", "ops", "aten", "torchvision", "attention", "flex_attention"}
_OVERLOAD = re.compile(r"(\b(?:aten|torchvision)\.(?!ops\.)\w+)\.\w+$")


class UnknownOpError(SamebitsError, LookupError):
    """The catalog has no entry for a name."""


@cache
def rows(across: str = "runs") -> dict[str, dict[str, Any]]:
    """Each entry's table by its name, with its family. Ours come first, and what has no kernel last."""
    if across not in LEVELS:
        raise SettingError(f"across is {across!r}; give {' or '.join(map(repr, LEVELS))}.")
    # By path, since importing `samebits.ops` would import torch.
    paths = sorted(_PACKAGE.glob("ops/*/catalog.toml"))
    found = {
        name: _DEFAULTS | row | {"family": path.parent.name}
        for path in paths
        for name, row in _tables(path, across).items()
    }

    def rank(name: str) -> tuple[int, bool, str]:
        owner = ("samebits", "pytorch", "none").index(found[name]["owner"])
        return owner, owner > 0 and found[name]["by_default"] == "repeats", found[name]["under_mode"]

    return {name: found[name] for name in sorted(found, key=rank)}


def _tables(path: Path, across: str) -> dict[str, dict[str, Any]]:
    tables = tomllib.loads(path.read_text("utf-8"))
    if across == "runs":
        return {name: row for name, row in tables.items() if name not in LEVELS}
    return {name: {"flag": "Changes nothing."} | row for name, row in tables.get(across, {}).items()}


def entries(across: str = "runs") -> tuple[Entry, ...]:
    """Every entry of the catalog for one level."""
    return _entries(across)


@cache
def _entries(across: str) -> tuple[Entry, ...]:
    measured = {
        row["workload"]: Cost(workload=row["workload"], ratio=float(row["ratio"]), measured_on=row["measured_on"])
        for row in csv.DictReader((_PACKAGE / "catalog" / "costs.csv").read_text("utf-8").splitlines())
    }
    return tuple(
        Entry(
            name=name,
            across=across,
            functions=tuple(row["functions"]),
            reached_as=tuple(row["reached_as"]),
            promises=tuple(PROMISES[number - 1] for number in row["promises"]),
            costs=tuple(measured.get(each, Cost(workload=each)) for area in row["bench"].values() for each in area),
            **{key: row[key] for key in ("by_default", "why", "flag", "under_mode", "owner", "path")},
        )
        for name, row in rows(across).items()
    )


def find(name: str, across: str = "runs") -> tuple[Entry, ...]:
    """The entries for one of the catalog's own names, a public function or an ATen op. One of that name comes first.

    Raises:
        LookupError: If there is none, which says nothing about the op. It is a `SamebitsError` too.
    """
    key = _checked_key(name)
    found = [entry for entry in entries(across) if key in map(_key, _names(entry))]
    if found:
        return tuple(sorted(found, key=lambda entry: _key(entry.name) != key))
    near = "".join(f"Did you mean {' or '.join(names)}? " for names in [_near(key, across)] if names)
    if across != "runs":
        raise UnknownOpError(
            f"the catalog has no entry for {name!r} across {across}. {near}A function that is made of other ops is "
            f"served or refused as they are, and an op that `samebits catalog --across {across}` lacks is refused."
        )
    raise UnknownOpError(
        f"the catalog has no entry for {name!r}, which doesn't mean that it repeats. {near}"
        "`samebits catalog` lists the entries, and samebits.probe(fn, *args) tests any call."
    )


def groups(name: str | None = None, across: str = "batches") -> tuple[Group, ...]:
    """What a level does with the ops that have no entry: all the groups, or those that list this op."""
    if across not in LEVELS[1:]:
        raise SettingError(f"across is {across!r}; give 'batches' or 'hardware', the levels that have groups.")
    if name is None:
        return grouping.all_groups(across)
    key = _checked_key(name)
    op = grouping.stem(name.removeprefix("torch.ops.").replace("aten.", "aten::"))
    of_library = name.removeprefix("torch.ops.").replace(".", "::", 1)
    by_pattern = grouping.by_pattern(op, across) or grouping.by_pattern(of_library, across)
    named = tuple(x for x in groups(None, across) if key in (_key(each.partition(".")[0]) for each in x.ops))
    return named or tuple(by_pattern)


def _checked_key(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; give it as text, such as find('F.interpolate')")
    return _key(name)


def _names(entry: Entry) -> tuple[str, ...]:
    return entry.name, *entry.functions, *entry.reached_as


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    """Makes one of `nn.MaxPool3d` and `F.max_pool3d`, and of `aten::put_` and `torch.ops.aten.put.default`."""
    *path, last = _OVERLOAD.sub(r"\1", name.strip().removesuffix("()").replace("::", ".")).lower().split(".")
    return ".".join([*(part for part in path if part not in _NAMESPACES), last.replace("_", "")])


def _near(key: str, across: str) -> list[str]:
    spelt: dict[str, str] = {}
    for entry in entries(across):
        for name in _names(entry):
            spelt.setdefault(_key(name), name)
    close = difflib.get_close_matches(key, spelt, cutoff=0.75)
    return [spelt[each] for each in close or [each for each in spelt if len(key) > 2 and key in each][:3]]


def entry_for(op: str, sparse: bool) -> dict[str, Any] | None:
    """Why an op varies by default and what to do, by its name in a trace, such as `aten.scatter_add_.default`."""
    name = ".".join(op.split(".")[:2]).rstrip("_")
    for row, entry in zip(rows().values(), entries(), strict=True):
        if name in entry.reached_as and entry.by_default == "varies" and row.get("sparse", sparse) == sparse:
            return {"name": entry.name, "reached_as": [*entry.reached_as], "why": entry.why, "remedy": _remedy(entry)}
    return None


def _remedy(entry: Entry) -> str:
    if entry.owner == "none":
        return entry.path
    ours = entry.owner == "samebits"
    return "samebits has a kernel for it." if ours else "Under the mode it takes PyTorch's deterministic path."
