"""Runs in this process, which write files and note their clock as the recorder would."""

import json
import time

from samebits.formats.results.comparing import compare
from samebits.formats.results.evidence import Evidence
from samebits.formats.results.fields import Summary
from samebits.formats.results.summary import summarise


class Run:
    def __init__(self, folder):
        self.folder, self.evidence = folder, Evidence()
        folder.mkdir(parents=True)

    def now(self, site, clock="perf_counter"):
        value = getattr(time, clock)()
        self.evidence.read_clock(clock, value, site)
        return value

    def file(self, path="file"):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / path

    def summaries(self):
        evidence = Evidence.load([json.loads(json.dumps(self.evidence.dump()))])
        files = {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if not path.is_dir()}
        return {path: summarise(stored, evidence, files) for path, stored in files.items()}


def summaries(folder, write, *arguments):
    run = Run(folder / str(len(list(folder.iterdir()))))
    write(run, *arguments)
    return run.summaries()


def compared(a, b):
    """The mismatches, which must be the same after a trip through JSON."""
    stored = [
        {path: Summary.from_json(json.loads(json.dumps(summary.to_json()))) for path, summary in run.items()}
        for run in (a, b)
    ]
    found, again = ([(m.a, m.b, len(m.differing), m.aside) for m in compare(*pair)] for pair in ((a, b), stored))
    assert found == again
    return compare(a, b)


def alarms(a, b):
    return [mismatch for mismatch in compared(a, b) if mismatch.alarming]
