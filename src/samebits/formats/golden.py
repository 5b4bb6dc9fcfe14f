"""Reading and writing a test's golden digests. It needs no torch. docs/reference/formats.md describes the file."""

import re
from pathlib import Path

import msgspec
from xxhash import xxh32_hexdigest

from samebits.formats import documents
from samebits.formats.schemas import checked

FORMAT = documents.JsonFormat("samebits-golden", 1, "golden digests", "Restore it, or remove it.")
_MOST_NAME = 80


class _Fields(msgspec.Struct):
    digests: dict[str, dict[str, str]]


def file_for(test_file: Path, test: str) -> Path:
    """One for each test, so that parallel workers never write the same file."""
    name = re.sub(r"[^a-z0-9_.-]", "_", test)[:_MOST_NAME]
    suffix = "" if name == test else f"-{xxh32_hexdigest(test.encode(errors='replace'))}"
    return test_file.parent / "golden" / test_file.stem / f"{name}{suffix}.json"


def read(path: Path) -> dict[str, dict[str, str]]:
    """By platform, and then by name."""
    return FORMAT.read(path, lambda found: checked(found, _Fields)).digests if path.exists() else {}


def store(path: Path, platform: str, name: str, digest: str) -> None:
    digests = read(path)
    digests.setdefault(platform, {})[name] = digest
    path.parent.mkdir(parents=True, exist_ok=True)
    documents.write(path, FORMAT.header() | {"digests": dict(sorted(digests.items()))})
