"""Drives a survey from a process that needs no torch."""

from typing import Any

from samebits.catalog import Entry
from samebits.errors import SamebitsError
from samebits.tools.bench.worker import Worker
from samebits.tools.probe.survey.findings import ProbedEntry, Settings


class Survey:
    def __init__(self, settings: Settings, worker: Worker) -> None:
        self.settings, self.worker = settings, worker
        self.machine: dict[str, Any] = worker.call("samebits.tools.probe.survey.jobs:describe_machine", settings)

    def examine(self, entry: Entry) -> ProbedEntry:
        try:
            finding: ProbedEntry = self.worker.call("samebits.tools.probe.survey.jobs:examine", entry, self.settings)
        except SamebitsError as error:
            finding = ProbedEntry(entry.name, "failed", str(error))
        if finding.verdict in ("failed", "disagrees"):
            self.worker.stop()  # An error may have broken its CUDA context.
        return finding
