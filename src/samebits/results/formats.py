"""Tells a file's format by its first bytes, and opens archives."""

from typing import IO

from samebits.results import text
from samebits.results.columns import Collector, blocks


def read(file: IO[bytes], out: Collector, path: str, depth: int = 0) -> str:
    head = file.read(4096)
    file.seek(0)
    return read_bytes(file, out, path) if b"\0" in head or not head else text.read(file, out, path)


def read_bytes(file: IO[bytes], out: Collector, path: str) -> str:
    file.seek(0)
    out.column(path or "contents", "bytes").add_bytes(blocks(file))
    return "bytes"
