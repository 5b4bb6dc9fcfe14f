"""What a summary holds, and its form in JSON."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

from xxhash import xxh3_64_intdigest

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
        """Raises `ValueError` or `TypeError` for anything that `to_json` can't have given."""
        if not isinstance(stored, dict) or not isinstance(stored.get("fields"), list):
            raise TypeError(f"a summary of a file is an object with a list of fields, not {stored!r:.40}")
        name, path = stored.get("format"), stored.get("path")
        if not isinstance(name, str) or not name.isidentifier() or len(stored["fields"]) > 2 * MOST_FIELDS + 2:
            raise ValueError(f"a summary has the format {name!r:.40} and {len(stored['fields'])} fields")
        fields = tuple(_field(at, field) for at, field in enumerate(stored["fields"]))
        return cls(name, fields, None if path is None else _number(path), _marks(stored.get("marks", [])))


def _field(at: int, stored: Any) -> Field:
    kind, count, digest, key, *rest = stored
    if kind not in get_args(Kind):
        raise ValueError(f"{kind!r:.40} is no kind of field")
    field = Field(f"field {at}", kind, _number(count), _number(digest), _number(key))
    if not rest:
        return field
    masked, marks, parts = rest
    return field._replace(masked=_number(masked), marks=_marks(marks), parts=tuple(map(_number, parts)))


def _number(stored: Any) -> int:
    if type(stored) is not int or not 0 <= stored < 2**64:
        raise ValueError(f"{stored!r:.40} is no count or digest")
    return stored


def _marks(stored: Any) -> tuple[str, ...]:
    if not isinstance(stored, list) or not all(mark in ("time", "name") for mark in stored):
        raise ValueError(f"{stored!r:.40} is no list of 'time' and 'name'")
    return tuple(stored)
