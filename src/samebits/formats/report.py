"""Reading and writing `reproducibility_report.json`. It needs no torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits.formats import documents

FORMAT = documents.JsonFormat(
    "samebits-report", 1, "a report", "Give the reproducibility_report.json that a run with a run_dir wrote."
)
# What a run adds to as it goes. Each is a sorted list of distinct strings, so that processes can merge theirs.
FINDINGS = ("kernels", "triton_configs", "nondeterministic_ops", "warnings")

Report = dict[str, Any]


def file_name(rank: int = 0) -> str:
    return f"reproducibility_report.rank{rank}.json" if rank else "reproducibility_report.json"


def read(path: str | os.PathLike[str]) -> Report:
    """Load and check a report, given its file or its run directory."""
    # The launcher imports this module in any Python that a command starts, and that one may lack msgspec.
    from samebits.formats.report_schema import known_fields

    return FORMAT.read(Path(path, file_name()) if os.path.isdir(path) else path, known_fields)


def write(path: Path, report: Report) -> None:
    documents.write(path, FORMAT.header() | report)


def is_foreign(path: Path) -> bool:
    """Whether a file is there that is no report, not even a damaged one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        data = file.read(documents.MAX_BYTES)
    with suppress(ValueError):
        return FORMAT.name not in repr(documents.parse(data))
    return FORMAT.name.encode() not in data and not f'{{\n  "format": "{FORMAT.name}'.encode().startswith(data)
