"""Turns the values that a reader finds into fields, in bounded memory."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO

from xxhash import xxh3_64

from samebits.formats.results.durations import EXACT, FLOAT32
from samebits.formats.results.evidence import Evidence
from samebits.formats.results.fields import MOST_FIELDS, WHOLE, Field, Kind, digest_of, encoded
from samebits.formats.results.masking import Masker, path_parts

Buffer = bytes | bytearray | memoryview
BLOCK = 2**20
_MOST_COLUMNS = 5000
_BATCH = 256
# Numbers that are kept to be judged together: in a column, and in a file. Later ones are judged one by one.
_MOST_NUMBERS, _MOST_NUMBERS_IN_ALL = 10_000, 1_000_000
# Searching text is slow, so it stops after this many characters in which no time or name was found.
_PATIENCE = 2**18
_NUMBER = re.compile(r" *\+?\d{1,20}(?:\.(\d*))?(?:[eE]([-+]?\d{1,2}))? *", re.ASCII)
_ITEM_SIZES = {"f": 4, "d": 8, "q": 8}


def blocks(file: IO[bytes], size: int | None = None, piece: int = BLOCK) -> Iterator[bytes]:
    """The next `size` bytes, or all the rest."""
    while size is None or size > 0:
        block = file.read(piece if size is None else min(size, piece))
        if not block:
            if size is not None:
                raise EOFError("the file is cut short")
            return
        size = None if size is None else size - len(block)
        yield block


def _error(value: float, code: str, maybe_rounded: bool) -> float:
    """How far a stored number may be from the time that it stands for."""
    if code == "q":
        return 1.0
    error = value * (FLOAT32 if code == "f" else EXACT)
    for decimals in range(1, 7 if maybe_rounded else 0):
        if abs(round(value, decimals) - value) <= error / 2:
            return error + 0.5 * 10.0**-decimals
    return error


class Column:
    """Takes either cells or array data. Its digests don't depend on the pieces in which they come."""

    def __init__(self, owner: "Collector", label: str, kind: Kind) -> None:
        self._owner, self._label, self._kind = owner, label, kind
        self._count = 0
        self._raw, self._masked, self._blanks = xxh3_64(), xxh3_64(), xxh3_64()
        self._masker = Masker(owner.evidence, owner.parts)
        self._searched = 0
        self._waiting: list[str] = []
        # Numbers with their errors, for as long as all of them may be times.
        self._numbers: list[tuple[float, float]] | None = None if kind in ("structure", "bytes") else []
        self._some_times = False
        self._all_names = kind in ("number", "text")

    def add(self, cell: str) -> None:
        self._waiting.append(cell)
        if len(self._waiting) >= _BATCH or len(cell) > 4096:
            self._flush()

    def extend(self, cells: Sequence[str]) -> None:
        self._flush()
        for at in range(0, len(cells), _BATCH):
            self._take(cells[at : at + _BATCH])

    def _flush(self) -> None:
        if self._waiting:
            self._take(self._waiting)
            self._waiting = []

    def _take(self, cells: Sequence[str]) -> None:
        self._count += len(cells)
        text = "\0".join(cells) + "\0"
        if text.count("\0") != len(cells):
            text = "".join(cell.replace("\0", "\ud800") + "\0" for cell in cells)
        self._all_names = self._all_names and self._owner.evidence.names.issuperset(map(str.strip, cells))
        if self._numbers is not None:
            self._note_cells(cells)
        if self._numbers is not None or self._all_names:
            self._blanks.update(bytes(map(bool, cells)))
        self._hash(text, search=self._kind != "number")

    def _hash(self, text: str, search: bool) -> None:
        data = encoded(text)
        self._raw.update(data)
        if search and (self._searched < _PATIENCE or self._masker.marks or self._masker.parts):
            self._searched += len(text)
            data = encoded(self._masker.mask(text))
        self._masked.update(data)

    def add_masked(self, raw: str, masked: str, masker: Masker) -> None:
        """For a reader that masks by itself."""
        self._masker, self._all_names, self._numbers = masker, False, None
        self._count += 1
        self._raw.update(encoded(raw))
        self._masked.update(encoded(masked))

    def add_bytes(self, pieces: Iterable[Buffer]) -> None:
        """Bytes of no known form. Printed times are looked for in the first piece and the last."""
        self._flush()
        last: Buffer | None = None
        size = 0
        for piece in pieces:
            if last is not None:
                self._add_piece(last, search=size == len(last))
            last, size = piece, size + len(piece)
        self._add_piece(last or b"", search=True)
        self._count += size
        self._hash(f"\0{size}\0", search=False)

    def _add_piece(self, piece: Buffer, search: bool) -> None:
        self._raw.update(piece)
        if search and (self._searched < 8 * BLOCK or self._masker.marks):
            self._searched += len(piece)
            # Only a run of printable bytes can be a time or a name.
            piece = re.sub(rb"[ -~]{8,}", self._mask_bytes, piece)
        self._masked.update(piece)

    def _mask_bytes(self, match: re.Match[bytes]) -> bytes:
        return self._masker.mask(match[0].decode()).encode() if re.search(rb"\d\d", match[0]) else match[0]

    def add_array(self, pieces: Iterable[Buffer], count: int, code: str = "") -> None:
        """`code` is that of `struct`, for the types that can hold a time: "f", "d" or "q"."""
        self._count += count
        for piece in pieces:
            self._raw.update(piece)
            if self._numbers is None or not len(piece):
                continue
            if code not in _ITEM_SIZES:
                self._numbers = None
                continue
            values = memoryview(piece).cast("B").cast(code)  # type: ignore[call-overload]
            for at in range(0, len(values), _BATCH):
                batch = values[at : at + _BATCH]
                if self._numbers is None or not all(0 <= value < 1e20 for value in batch):
                    self._numbers = None
                    break
                few = len(values) <= 16
                self._note([(value, _error(value, code, few)) for value in batch])

    def _note_cells(self, cells: Sequence[str]) -> None:
        numbers = []
        for cell in filter(None, cells):
            if not (match := _NUMBER.fullmatch(cell)):
                self._numbers = None
                return
            value, (fraction, exponent) = float(cell), match.groups()
            # A whole number may have been cut off rather than rounded.
            error = 1.0 if fraction is exponent is None else 0.5 * 10.0 ** (int(exponent or 0) - len(fraction or ""))
            numbers.append((value, error + value * EXACT))
        self._note(numbers)

    def _note(self, numbers: list[tuple[float, float]]) -> None:
        assert self._numbers is not None
        if not all(0 <= value < 1e20 for value, _ in numbers):
            self._numbers = None
            return
        self._numbers += numbers
        if len(self._numbers) > min(_MOST_NUMBERS, _MOST_NUMBERS_IN_ALL // len(self._owner.columns)):
            is_time = self._owner.evidence.is_time
            self._some_times = all(is_time(value) for value, _ in self._numbers)
            self._numbers = [] if self._some_times else None

    def _all_times(self) -> bool:
        if not self._numbers:
            return self._numbers is not None and self._some_times
        return self._owner.evidence.are_times(*zip(*self._numbers, strict=True))

    def field(self) -> Field:
        self._flush()
        label = Masker(self._owner.evidence).mask(self._label, numbers=False)
        field = Field(self._label, self._kind, self._count, self._raw.intdigest(), digest_of(f"{self._kind} {label}"))
        if self._count and (self._all_names or self._all_times()):
            return field._replace(masked=self._blanks.intdigest(), marks=("name" if self._all_names else "time",))
        if self._masker.marks or self._masker.parts:
            marks, parts = tuple(sorted(self._masker.marks)), tuple(map(digest_of, self._masker.parts))
            return field._replace(masked=self._masked.intdigest(), marks=marks, parts=parts)
        return field


class Collector:
    """The columns of one file. `structure` takes all that is no value: keys, lengths, types, shapes and order."""

    def __init__(self, evidence: Evidence, written: Collection[str] = ()) -> None:
        self.evidence, self.parts = evidence, path_parts(frozenset(written))
        self.columns: dict[tuple[str, Kind], Column] = {}
        self.structure = self.column("keys, shapes and order", "structure")
        # The digest of all of the file, if it was read line by line.
        self.whole: int | None = None

    def column(self, label: str, kind: Kind) -> Column:
        if (label, kind) not in self.columns:
            if len(self.columns) >= _MOST_COLUMNS:
                label = "other values"
            if (label, kind) not in self.columns:
                self.columns[label, kind] = Column(self, label, kind)
        return self.columns[label, kind]

    def array(self, label: str, layout: str, pieces: Iterable[Buffer], count: int, code: str = "") -> None:
        self.structure.add(layout)
        self.column(label, "array").add_array(pieces, count, code)

    def table(self, label: str, data: bytes, shape: tuple[int, ...], code: str) -> bool:
        """Takes a small matrix of wide numbers by its shorter side, since one of its lines may hold times."""
        if code not in ("d", "q") or len(shape) != 2 or not 1 < min(shape) <= 16 or len(data) > BLOCK:
            return False
        (rows, columns), values = shape, memoryview(data).cast(code)  # type: ignore[call-overload]
        if len(values) != rows * columns:
            return False
        for at in range(min(shape)):
            line = values[at * columns : (at + 1) * columns] if rows < columns else values[at::columns]
            where = f"[{at}]" if rows < columns else f"[:, {at}]"
            self.column(label + where, "array").add_array([line.tobytes()], len(line), code)
        return True

    def fields(self) -> tuple[Field, ...]:
        """At most 512 fields with times or names, as many without, and one for all the others."""
        kept: list[Field] = []
        rest: list[Field] = []
        room = {True: MOST_FIELDS, False: MOST_FIELDS}
        self.evidence.next_file()
        learnt = self.evidence.learnt
        fields = [column.field() for column in self.columns.values()]
        if self.evidence.learnt != learnt:
            fields = [column.field() for column in self.columns.values()]
        for column, field in zip(self.columns.values(), fields, strict=True):
            if field.count or column is not self.structure:
                room[field.masked is None] -= 1
                (kept if room[field.masked is None] >= 0 else rest).append(field)
        if rest:
            digest = digest_of(repr([(field.key, field.count, field.digest) for field in rest]))
            kept.append(Field(f"{len(rest)} more fields, from {rest[0].label}", "bytes", len(rest), digest))
        if self.whole is not None:
            kept.append(Field("all of the text", "text", 1, self.whole, WHOLE))
        return tuple(kept)
