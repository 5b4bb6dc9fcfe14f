"""Reading and writing a table of tuned Triton configs. It needs no torch. docs/reference/formats.md has the fields."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from samebits.errors import FormatError
from samebits.formats import documents
from samebits.formats.schemas import checked

REMEDY = "Make a new one with `samebits run --save-tuning FILE`."
FORMAT = documents.JsonFormat("samebits-tuning", 1, "a tuning table", REMEDY)

Config = dict[str, Any]


class _Choice(msgspec.Struct):
    kernel: str
    key: str
    config: Config


class _Fields(msgspec.Struct):
    device_name: str
    triton_version: str
    choices: list[_Choice]


class Table(NamedTuple):
    device_name: str
    triton_version: str
    # By kernel and key. There are several where one function was decorated with several lists of configs.
    choices: dict[tuple[str, str], list[Config]]

    def document(self) -> dict[str, Any]:
        return FORMAT.header() | {
            "device_name": self.device_name,
            "triton_version": self.triton_version,
            "choices": [
                {"kernel": kernel, "key": key, "config": config}
                for kernel, key in sorted(self.choices)
                for config in self.choices[kernel, key]
            ],
        }

    def digest(self) -> str:
        """The same for any encoding and spacing of the file."""
        return hashlib.sha256(json.dumps(self.document(), sort_keys=True).encode()).hexdigest()


def read(path: str | os.PathLike[str]) -> Table:
    stored = FORMAT.read(path, lambda found: checked(found, _Fields))
    table = Table(stored.device_name, stored.triton_version, {})
    for choice in stored.choices:
        table.choices.setdefault((choice.kernel, choice.key), []).append(choice.config)
    return table


def write(path: Path, table: Table) -> None:
    document = table.document()
    if len(json.dumps(document, indent=2)) >= documents.MAX_BYTES:
        raise FormatError(
            f"The tuning table {path} has reached the limit of {documents.MAX_BYTES // 2**20} MiB. "
            "Tune on a shorter run, or one with fewer distinct shapes."
        )
    documents.write(path, document)
