"""Reads JSON, JSON Lines, CSV and logs."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, zip_longest
from typing import IO, Any

from xxhash import xxh3_64

from samebits.formats.results.columns import BLOCK, Collector
from samebits.formats.results.fields import encoded
from samebits.formats.results.masking import Masker
from samebits.formats.results.nests import Printed, Walker

_LARGEST_JSON = 32 * 2**20
# Lines after these count as one text.
_MOST_LINES = 50_000
_LONGEST_LINE = 4000
_MOST_TEMPLATES = 1000
# The spaces before a number go with it, since they pad it to a width.
_NUMBER = re.compile(r"( *(?<![\w.])-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)")
_SVG_ID = re.compile(r'( id="|href="#|url\(#)(\w+[0-9a-f]{10})\b')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return found


_parse = json.JSONDecoder(
    parse_float=Printed, parse_int=Printed, parse_constant=Printed, object_pairs_hook=_without_repeats
).decode


def read(file: IO[bytes], out: Collector, path: str) -> str:
    text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")  # type: ignore[type-var]
    try:
        return _read_text(text, out, path)
    finally:
        text.detach()


def read_string(text: str, out: Collector, path: str) -> None:
    _read_text(io.StringIO(text, newline=""), out, path)


def _read_text(text: IO[str], out: Collector, path: str) -> str:
    head = text.read(2**16)
    if head.lstrip()[:1] in ("{", "["):
        whole = head + text.read(_LARGEST_JSON)
        if not text.read(1) and _read_json(whole, out, path):
            return "json"
    text.seek(0)
    # No line is longer than a block, so that memory is bounded.
    lines = iter(partial(text.readline, BLOCK), "")
    if re.match(r"(<\?xml.*?)?<svg\b", head[:1000], re.DOTALL):
        # matplotlib salts the ids by which a picture's parts refer to each other.
        ids: dict[str, int] = {}
        renamed = (_SVG_ID.sub(lambda id: f"{id[1]}id{ids.setdefault(id[2], len(ids))}", line) for line in lines)
        _read_lines(renamed, out, path)
        return "svg"
    if delimiter := _delimiter(head):
        _read_table(csv.reader(text, delimiter=delimiter, strict=True), out, path)
        return "csv"
    _read_lines(islice(lines, _MOST_LINES), out, path)
    while batch := list(islice(lines, 256)):
        out.column(f"{path} later lines".lstrip(), "text").extend(batch)
    if not path:
        text.seek(0)
        hasher = xxh3_64()
        while block := text.read(BLOCK):
            hasher.update(encoded(block))
        out.whole = hasher.intdigest()
    return "text"


def _read_json(text: str, out: Collector, path: str) -> bool:
    try:
        value = _parse(text)
    except (ValueError, RecursionError):
        return False
    Walker(out).visit(value, path)
    return True


def _delimiter(head: str) -> str | None:
    """A table has as many cells in each row, and a column of numbers. A log with commas has no such column."""
    if head.startswith("{"):
        return None
    # The comma in logging's "12:00:00,123" is no delimiter.
    lines = re.sub(r"(:\d\d),(\d{3}\b)", r"\1.\2", head).splitlines(keepends=True)[:50]
    for delimiter in ",\t;":
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error:
            continue
        rows = rows[:-1] if len(rows) > 3 else rows
        even = len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1
        filled = ([cell for cell in column if cell] for column in zip(*rows[1:], strict=True))
        if even and any(cells and all(map(_NUMBER.fullmatch, cells)) for cells in filled):
            return delimiter
    return None


def _read_table(rows: Iterator[list[str]], out: Collector, path: str) -> None:
    names = next(rows)
    batch = [names] if any(map(_NUMBER.fullmatch, names)) else []
    if batch:
        names = []
    out.structure.extend(names)
    size = max(16, 2**16 // len(names or batch[0]))
    while batch := batch + list(islice(rows, size)):
        out.structure.add(str(list(map(len, batch))))
        for at, cells in enumerate(zip_longest(*batch, fillvalue="")):
            name = repr(names[at][:100]) if at < len(names) else str(at + 1)
            out.column(f"{path} column {name}".lstrip(), "text").extend(cells)
        batch = []


def _read_lines(lines: Iterable[str], out: Collector, path: str) -> None:
    """Lines that are alike but for their numbers share a template, and each of its numbers is a column."""
    masker = Masker(out.evidence, out.parts)
    wording = out.column(f"{path} lines".lstrip(), "text")
    templates: dict[str, list[Any]] = {}
    for line in lines:
        if line.startswith("{") and _read_json(line, out, f"{path}[*]"):
            wording.add_masked("\0json", "\0json", masker)
            continue
        if len(line) > _LONGEST_LINE:
            wording.add_masked("\0long", "\0long", masker)
            out.column(f"{path} long lines".lstrip(), "text").add(line)
            continue
        masked = masker.mask(line, numbers=False)
        pieces = _NUMBER.split(masked)
        template = "\ud800".join(pieces[::2])
        if len(pieces) > 1 and template not in templates and len(templates) < _MOST_TEMPLATES:
            shown = " ".join(template.replace("\ud800", " #").split())[:200]
            labels = (f"{path} number {at + 1} of {shown!r}".lstrip() for at in range(len(pieces) // 2))
            templates[template] = [out.column(label, "number") for label in labels]
        if template in templates:
            for column, number in zip(templates[template], pieces[1::2], strict=True):
                column.add(number)
        else:
            template = masked
        # What was masked counts for the plain digest, but the numbers, which have their columns, don't.
        wording.add_masked(template + "".join(masker.replaced), template, masker)
