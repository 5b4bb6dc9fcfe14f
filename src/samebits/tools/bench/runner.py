"""Drives a benchmark run from a process that needs no torch."""

from dataclasses import replace
from typing import Any

from samebits.errors import SamebitsError
from samebits.tools.bench.results import Machine, Row, Settings
from samebits.tools.bench.targets import Target
from samebits.tools.bench.worker import Worker


class Runner:
    def __init__(self, settings: Settings, worker: Worker) -> None:
        self.settings, self.worker = settings, worker
        self.machine: Machine = self._job("describe_machine", settings)

    def time(self, target: Target) -> Row:
        settings = replace(self.settings, variants=self.settings.variants_for(target))
        try:
            row: Row = self._job("time_workload", target, settings, self.machine)
            if row.failed and not self._job("device_works", self.settings):
                self.worker.stop()
        except SamebitsError as error:
            return Row.failure(target, self.settings, str(error))
        return row

    def profile(self, target: Target, row: Row) -> None:
        """Adds kernel times to the row. Do all timing first: once attached, the profiler slows every launch."""
        variants = [name for name, each in row.variants.items() if name in row.compared and each.ms]
        if not variants:
            return
        try:
            row.kernels = self._job("profile_workload", target, self.settings, variants)
        except SamebitsError as error:
            row.profile_error = str(error)
            self.worker.stop()

    def _job(self, name: str, *args: object) -> Any:
        return self.worker.call(f"samebits.tools.bench.jobs:{name}", *args)
