"""The JSON part of a frame. docs/reference/formats.md names the columns of its rows."""

from typing import Annotated, Any

import msgspec

from samebits.formats.documents import TOO_DEEP, is_too_deep
from samebits.formats.schemas import Natural

# Each form that refers to such a text copies it.
_Short = Annotated[str, msgspec.Meta(max_length=4096)]
# The number of a row in `sites`.
_Site = Natural | None


class _Process(msgspec.Struct):
    rank: int
    depth: int
    helper: bool
    started: float


class Facts(msgspec.Struct):
    step: int
    ends_step: bool = False
    time: float | None = None
    process: _Process | None = None
    environment: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None
    with_ops: bool | None = None
    busy: bool | None = None
    end: str | None = None
    optimizer: int = 0
    collectives: int = 0
    sites: tuple[tuple[str, int, _Short, str | None, int, tuple[str, ...], _Site], ...] = ()
    values: tuple[tuple[_Short, _Short, str, _Site, str], ...] = ()
    forms: tuple[tuple[str, str, str, str, _Site, list[Natural], list[Natural]], ...] = ()
    notes: tuple[tuple[str, _Site, int | None, float, str, str, int], ...] = ()
    tallies: tuple[tuple[Natural, int, int, bool], ...] = ()
    files: tuple[tuple[_Short, _Site, Any, bool], ...] | None = None
    sources: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        for name, free_form in (("environment", self.environment), ("settings", self.settings)):
            if free_form and is_too_deep([free_form]):
                raise ValueError(f"{name} {TOO_DEEP}")
