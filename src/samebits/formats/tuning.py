"""Reading and writing a table of tuned Triton configs. It needs no torch. docs/reference/formats.md has the fields."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from samebits.errors import FormatError
from samebits.formats import report

FORMAT = "samebits-tuning"
FORMAT_VERSION = 1
REMEDY = "Make a new one with `samebits run --save-tuning FILE`."

Config = dict[str, Any]

_FIELDS: dict[str, tuple[type, ...]] = {"device_name": (str,), "triton_version": (str,), "choices": (list,)}
_CHOICE: dict[str, tuple[type, ...]] = {"kernel": (str,), "key": (str,), "config": (dict,)}


class Table(NamedTuple):
    device_name: str
    triton_version: str
    # By kernel and key. There are several where one function was decorated with several lists of configs.
    choices: dict[tuple[str, str], list[Config]]

    def document(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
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
    try:
        with open(path, "rb") as file:
            data = file.read(report.MAX_BYTES + 1)
    except OSError as error:
        raise FormatError(f"Can't read the tuning table {path}: {error.strerror}. {REMEDY}") from None
    try:
        return _checked(report.parse(data))
    except ValueError as error:
        raise FormatError(f"Can't use {path} as a tuning table: {error} {REMEDY}") from None


def _checked(found: object) -> Table:
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}".')
    report.check_version(found, FORMAT_VERSION)
    report.check_fields(found, _FIELDS, "")
    table = Table(found["device_name"], found["triton_version"], {})
    for number, choice in enumerate(found["choices"]):
        if not isinstance(choice, dict):
            raise ValueError(f"choices[{number}] is {choice!r:.40}; expected dict.")
        report.check_fields(choice, _CHOICE, f"choices[{number}].")
        table.choices.setdefault((choice["kernel"], choice["key"]), []).append(choice["config"])
    return table


def write(path: Path, table: Table) -> None:
    document = table.document()
    if len(json.dumps(document, indent=2)) >= report.MAX_BYTES:
        raise FormatError(
            f"The tuning table {path} has reached the limit of {report.MAX_BYTES // 2**20} MiB. "
            "Tune on a shorter run, or one with fewer distinct shapes."
        )
    report.write(path, document)
