"""What a level does with the ops that samebits doesn't override for it, from batches.toml and hardware.toml.

A group's `ops` are ATen's, without the underscore of an in-place form, or "library::op". A name may have an overload,
as in "scatter.src" or "round.default", or be a pattern with `*`. The first group that names an op and fits the call has
it, and patterns come after all names. An op that no group has is refused.
"""

import tomllib
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

DEVICES = ("CPU", "CUDA")


@dataclass(frozen=True, kw_only=True)
class Group:
    """Ops that have one verdict for one reason."""

    verdict: Literal["safe", "outside", "refused"]
    kind: str
    why: str
    ops: tuple[str, ...] = ()
    devices: tuple[str, ...] = DEVICES
    layouts: tuple[str, ...] = ("dense",)
    composite: bool = False
    """Whether it holds only for those of an op's forms that have no kernel for the device."""
    above_autograd: bool = False
    """Whether its ops compute where PyTorch takes others apart, and so must be stopped there."""
    dtypes: Literal["all", "real", "integer"] = "all"
    """The calls for which it holds. The others are refused."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


UNLISTED = Group(verdict="refused", kind="not listed", why="It is not known to keep the level's promise.")


@cache
def all_groups(across: str = "batches") -> tuple[Group, ...]:
    tables = tomllib.loads(Path(__file__).with_name(f"{across}.toml").read_text("utf-8"))["group"]
    for table in tables:
        table["ops"] = table["ops"].split()
        table |= {key: tuple(value) for key, value in table.items() if isinstance(value, list)}
    return tuple(Group(**table) for table in tables)


@cache
def _index(across: str) -> tuple[dict[str, list[Group]], list[tuple[str, Group]]]:
    names: dict[str, list[Group]] = {}
    for group in all_groups(across):
        for op in group.ops:
            names.setdefault(op, []).append(group)
    return names, [(op, group) for group in all_groups(across) for op in group.ops if "*" in op]


def stem(schema: str) -> str:
    """The op as the table spells it: "add" for "aten::add_.Tensor"."""
    op = schema.removeprefix("aten::").partition(".")[0]
    return op if op.endswith("__") else op.removesuffix("_")


@cache
def by_pattern(op: str, across: str = "batches") -> list[Group]:
    # Another library's op may be called anything, so only ours and torchvision's are known by their endings.
    known = op.rpartition("::")[0] in ("", "samebits", "torchvision")
    patterns = _index(across)[1]
    return [group for pattern, group in patterns if (known or "::" in pattern) and fnmatchcase(op, pattern)]


def group_of(
    schema: str, device: str = "CPU", layout: str = "dense", composite: bool = False, *, across: str = "batches"
) -> Group:
    """The group of one overload's kernel. `composite` says that it serves every device, as those made of ops do."""
    names, op = _index(across)[0], stem(schema)

    def fits(group: Group) -> bool:
        return device in group.devices and layout in group.layouts and composite >= group.composite

    named = filter(fits, (*names.get(f"{op}.{schema.partition('.')[2] or 'default'}", ()), *names.get(op, ())))
    return next(named, None) or next(filter(fits, by_pattern(op, across)), UNLISTED)
