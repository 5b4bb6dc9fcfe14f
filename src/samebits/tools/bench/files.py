"""Results as CSV and JSON."""

import csv
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import TextIO

from samebits.tools.bench.results import Machine, Measurement, Row

COLUMNS = [
    "workload",
    "area",
    *(each.name for each in fields(Measurement)),
    "target",
    "verdict",
    "least_bytes",
    *(each.name for each in fields(Machine) if each.name != "across"),
    "target_extra_us",
    "target_memory",
    "across",
]


class CsvWriter:
    """A line for each variant of each workload, flushed at once so that a killed run keeps its rows."""

    def __init__(self, file: TextIO, machine: Machine) -> None:
        self.file, self.machine = file, machine
        self.writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        self.writer.writeheader()
        file.flush()

    def write(self, row: Row) -> None:
        parts = [(f"{row.workload} {label}", each) for label, part in row.parts.items() for each in part.values()]
        for workload, measurement in [*((row.workload, each) for each in row.variants.values()), *parts]:
            line = asdict(measurement) | asdict(self.machine)
            line.update(workload=workload, area=row.area, least_bytes=row.least_bytes)
            line.update(mechanisms=" ".join(measurement.mechanisms))
            if row.area in ("batches", "hardware") and self.machine.across == "runs":
                line.update(across=row.area)
            if (workload, measurement.variant) == (row.workload, "samebits"):
                line.update(target=row.target, verdict=row.verdict)
                line.update(target_extra_us=row.target_extra_us, target_memory=row.target_memory)
            self.writer.writerow({key: f"{v:.5g}" if isinstance(v, float) else v for key, v in line.items()})
        self.file.flush()


def as_json(machine: Machine, rows: Sequence[Row]) -> str:
    return json.dumps(
        {"machine": asdict(machine), "rows": [asdict(row, dict_factory=_valid) for row in rows]}, indent=2
    )


def _valid(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no NaN or infinity, so they go as strings."""
    return {key: str(v) if isinstance(v, float) and not math.isfinite(v) else v for key, v in pairs}
