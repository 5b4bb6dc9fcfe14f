"""A stream file: a header, then frames that each carry their length and checksum, so any prefix can be read."""

import json
import struct
import sys
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samebits.errors import FormatError
from samebits.formats.documents import TOO_DEEP

MAGIC = b"samebits-trace\n\0"
FORMAT_VERSION = 3
SUFFIX = ".stream"
HEADER = MAGIC + struct.pack("<I", FORMAT_VERSION)
MAX_FRAME_BYTES = 64 * 2**20

# Bytes of JSON, number of events, number of 64-bit words, CRC-32 of the three parts.
_PREFIX = struct.Struct("<IIII")


class Frame(NamedTuple):
    facts: dict[str, Any]
    forms: "array[int]"
    digests: "array[int]"
    version: int
    # As `measures.encode` gives them. They follow the digests.
    measures: bytes = b""


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def encode(facts: dict[str, Any], forms: list[int], digests: list[int], measures: bytes = b"") -> bytes:
    words = -(-len(measures) // 8)
    facts = facts | {"measures": words} if words else facts
    text = json.dumps(facts, separators=(",", ":")).encode()
    body = b"".join((text, _little_endian(array("I", forms)), _little_endian(array("Q", digests))))
    body += measures.ljust(8 * words, b"\0")
    return _PREFIX.pack(len(text), len(forms), len(digests) + words, zlib.crc32(body)) + body


def read(path: Path) -> Iterator[Frame]:
    """The whole frames of a file. One that is cut short ends it, as after a kill; one that is damaged is an error."""
    try:
        with path.open("rb") as file:
            version = _version(path, file.read(len(HEADER)))
            while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
                at = file.tell() - _PREFIX.size
                text, events, digests, checksum = _PREFIX.unpack(prefix)
                size = text + 4 * events + 8 * digests
                if size > MAX_FRAME_BYTES:
                    raise damaged(path, f"the frame at byte {at} is over the limit of {MAX_FRAME_BYTES // 2**20} MiB")
                body = file.read(size)
                # A crash of the machine can leave zeros where the last writes should be.
                if len(body) < size or not any(prefix):
                    return
                if zlib.crc32(body) != checksum:
                    raise damaged(path, f"the frame at byte {at} fails its checksum")
                try:
                    facts = json.loads(body[:text])
                except RecursionError:
                    raise damaged(path, f"the frame at byte {at} {TOO_DEEP}") from None
                except ValueError:
                    raise damaged(path, f"the frame at byte {at} isn't JSON") from None
                words = facts.pop("measures", 0) if isinstance(facts, dict) else 0
                if type(words) is not int or not 0 <= words <= digests:
                    raise damaged(path, f"the frame at byte {at} has no room for its measures")
                split, end = text + 4 * events, size - 8 * words
                numbers = _little_endian(array("I", body[text:split])), _little_endian(array("Q", body[split:end]))
                yield Frame(facts, *numbers, version, body[end:])
    except OSError as error:
        raise FormatError(f"Can't read {path}: {error.strerror}.") from None


def damaged(path: Path, why: str) -> FormatError:
    return FormatError(f"The trace {path} is damaged: {why}. Copy or record it again.")


def _version(path: Path, header: bytes) -> int:
    if len(header) < len(HEADER) and MAGIC.startswith(header[: len(MAGIC)]):
        raise FormatError(f"The trace {path} is cut short before its first record. Copy or record it again.")
    if not header.startswith(MAGIC):
        raise FormatError(
            f"{path} is not a samebits trace, or an editor or a transfer saved it as text. "
            "Give the folder that `samebits record -o` wrote, copied as binary."
        )
    version = int.from_bytes(header[len(MAGIC) :], "little")
    if not 1 <= version <= FORMAT_VERSION:
        raise FormatError(
            f"The trace {path} has format version {version}, and this samebits reads up to {FORMAT_VERSION}. "
            "Upgrade samebits."
        )
    return version
