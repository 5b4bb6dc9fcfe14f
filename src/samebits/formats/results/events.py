"""Reads TensorBoard's event files: records that each hold one `Event`, a protocol buffer."""

import struct
from collections.abc import Iterator
from typing import IO

from samebits.formats.results.columns import Collector

_WALL_TIME, _SUMMARY = 1, 5
_TAG, _SIMPLE_VALUE = 1, 2


def is_events(head: bytes) -> bool:
    return head[12:13] == b"\x09" and b"brain.Event:" in head[12:64]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number has no end")


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 0:
            size = _varint(data, at)[1] - at
        elif key & 7 == 2:
            size, at = _varint(data, at)
        else:
            size = {1: 8, 5: 4}[key & 7]
        if at + size > len(data):
            raise ValueError("a field is cut short")
        yield key >> 3, data[at : at + size]
        at += size


def read(file: IO[bytes], out: Collector, path: str) -> str:
    times = out.column(f"{path} wall_time".lstrip(), "array")
    while header := file.read(12):
        # The length and the record are each followed by a checksum.
        (size,) = struct.unpack("<Q4x", header)
        record = file.read(size)
        if len(file.read(4)) != 4:
            raise EOFError("the file is cut short")
        for number, data in _fields(record):
            out.structure.add(f"event {number}")
            if number == _WALL_TIME:
                times.add_array([data], 1, "d")
            elif number == _SUMMARY:
                for _, value in _fields(data):
                    _read_value(list(_fields(value)), out, path)
            elif len(data) <= 10:
                out.structure.add(data.hex())
            else:
                out.column(f"{path} other events".lstrip(), "bytes").add_bytes([data])
    return "events"


def _read_value(fields: list[tuple[int, bytes]], out: Collector, path: str) -> None:
    tag = dict(fields).get(_TAG, b"").decode("utf-8", "surrogateescape")
    label = f"{path} tag {tag!r}".lstrip()
    out.structure.extend([tag, str([number for number, _ in fields])])
    for number, data in fields:
        if number == _SIMPLE_VALUE:
            out.column(label, "array").add_array([data], 1, "f")
        elif number != _TAG:
            out.column(label, "bytes").add_bytes([data])
