"""What a summary holds, and its form in JSON."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from samebits.formats.schemas import Natural, checked

Kind = Literal["array", "number", "text", "structure", "bytes"]
MOST_FIELDS = 512


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def digest_of(text: str) -> int:
    return xxh3_64_intdigest(encoded(text))


# The key of a field that stands for a whole text. If it is equal in two runs, the other fields need no look: they can
# differ all the same, where a time of day in the data happens to fall within one of the runs.
WHOLE = digest_of("whole")


class Field(NamedTuple):
    """One column of a file: a tensor, a table's column, a path in JSON, or one number of lines that look alike."""

    label: str
    kind: Kind
    count: int  # type: ignore[assignment]
    digest: int
    # Stands for the label, which JSON doesn't hold.
    key: int = 0
    # The digest without the run's times and names, or None if it holds none.
    masked: int | None = None
    # Which of "time" and "name" it holds.
    marks: tuple[str, ...] = ()
    # Digests of the parts of written paths that `masked` leaves out, in order.
    parts: tuple[int, ...] = ()


class Summary(NamedTuple):
    format: str
    fields: tuple[Field, ...]
    # The digest of the file's path without the run's times and names, and which of the two it holds.
    masked_path: int | None = None
    path_marks: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Digests and counts only. `from_json` labels the fields by position."""
        fields = [
            [*field[1:5], *([field.masked, list(field.marks), list(field.parts)] if field.masked is not None else [])]
            for field in self.fields
        ]
        return {"format": self.format, "fields": fields, "path": self.masked_path, "marks": list(self.path_marks)}

    @classmethod
    def from_json(cls, stored: Any) -> Summary:
        """Raises `ValueError` for anything that `to_json` can't have given."""
        found = checked(stored, _StoredSummary)
        if not found.format.isidentifier():
            raise ValueError(f"{found.format!r:.40} is no name of a format")
        fields = tuple(Field(f"field {at}", *msgspec.structs.astuple(row)) for at, row in enumerate(found.fields))
        return cls(found.format, fields, found.path, found.marks)


class _StoredField(msgspec.Struct, array_like=True):
    kind: Kind
    count: Natural
    digest: Natural
    key: Natural
    masked: Natural | None = None
    marks: tuple[Literal["time", "name"], ...] = ()
    parts: tuple[Natural, ...] = ()


class _StoredSummary(msgspec.Struct):
    format: str
    fields: Annotated[list[_StoredField], msgspec.Meta(max_length=2 * MOST_FIELDS + 2)]
    path: Natural | None = None
    marks: tuple[Literal["time", "name"], ...] = ()
