"""Drives a survey from a process that needs no torch."""

from typing import Any

from samebits.catalog import Entry
from samebits.errors import SamebitsError
from samebits.tools.bench.worker import Worker
from samebits.tools.probe.survey.findings import ProbedEntry, Settings, judge_machines

_DIGESTS = "samebits.tools.probe.survey.machines:digests"


class Survey:
    def __init__(self, settings: Settings, worker: Worker) -> None:
        self.settings, self.worker = settings, worker
        # A process chooses its instruction set once.
        self.without_vectors = Worker()
        self.machine: dict[str, Any] = worker.call("samebits.tools.probe.survey.jobs:describe_machine", settings)

    def examine(self, entry: Entry) -> ProbedEntry:
        try:
            if entry.across == "hardware":
                finding = self._compare_machines(entry)
            else:
                finding = self.worker.call("samebits.tools.probe.survey.jobs:examine", entry, self.settings)
        except SamebitsError as error:
            finding = ProbedEntry(entry.name, "failed", str(error))
        if finding.verdict in ("failed", "disagrees"):
            self.worker.stop()  # An error may have broken its CUDA context.
        return finding

    def _compare_machines(self, entry: Entry) -> ProbedEntry:
        places = {"1 thread": ("cpu", 1), "3 threads": ("cpu", 3)} | (
            {"the GPU": ("cuda", 1)} if self.machine["gpu"] else {}
        )
        if isinstance(here := self.worker.call(_DIGESTS, entry, places), str):
            return ProbedEntry(entry.name, "skipped", here)
        found, control = here.across_hardware, here.control
        if here.instruction_set != "DEFAULT":
            self.without_vectors.call("os:putenv", "ATEN_CPU_CAPABILITY", "default")
            there = self.without_vectors.call(_DIGESTS, entry, {f"no {here.instruction_set}": ("cpu", 1)})
            found, control = found | there.across_hardware, control | there.control
        served = any(name.startswith(f"{entry.name}/") for name in here.mechanisms)
        return ProbedEntry(entry.name, *judge_machines(found, control, served), mechanisms=here.mechanisms)
