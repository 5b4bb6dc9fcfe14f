"""The OpInfo sweep, for ops that vary or are refused under the mode: python benchmarks/sweep.py --csv RESULTS.csv

Probes PyTorch's OpInfo database with enlarged inputs, the sparse ops and the catalog's calls, in several processes.
Exits with 1 if an op varies, is refused or breaks under the mode and the catalog doesn't say so, and with 2 if the
planted op was missed or an op crashed, timed out or was not reached.
"""

import argparse
import csv
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict, fields, replace
from multiprocessing.connection import wait
from pathlib import Path

import psutil
from arguments import positive, prepare_csv
from sweep_record import FAULTS, GAPS, OUTCOMES, PLANTED, Record

from samebits.mode import environment

SOURCES = ("catalog", "extra", "opinfo")
MOST_RESTARTS = 3  # in a row, of a worker that dies before it is ready


def serve(pipe, options):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.update(environment.defaults(os.environ))  # Before the import below starts CUDA.
    import sweep_worker

    sweep_worker.serve(pipe, options)


class Worker:
    """A process, and the record of the op that it is probing as it last stood."""

    def __init__(self, options, failures=0):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, options))
        self.process.start()
        theirs.close()
        self.failures, self.ready, self.record, self.due = failures, False, None, math.inf

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Sweep:
    def __init__(self, options, write, done):
        self.options, self.write, self.done = options, write, done
        self.end = time.monotonic() + options.seconds
        self.queue = None  # The first worker to be ready lists the ops.
        self.workers = []

    def run(self):
        try:
            self.workers += [Worker(self.options) for _ in range(self.options.workers)]
            while time.monotonic() < self.end and (self.queue is None or self.queue or self.busy()):
                speaking = wait([worker.pipe for worker in self.workers], timeout=0.1)
                for worker in list(self.workers):
                    if worker.pipe in speaking:
                        self.listen(worker)
                    elif time.monotonic() > worker.due:
                        self.replace(worker, "timed out", f"one sample took over {self.options.limit:g} s")
                for worker in self.workers:
                    if worker.ready and worker.record is None and self.queue:
                        self.assign(worker)
        finally:
            for worker in self.workers:
                worker.stop()
            for worker in self.busy():
                self.write(worker.record.stopped("timed out", "the sweep's time ran out"))
            for record, _ in self.queue or ():
                self.write(record)

    def busy(self):
        return [worker for worker in self.workers if worker.record is not None]

    def assign(self, worker):
        """Gives the op its share of the time that is left, so that what quick ops save goes to later ones."""
        share = self.queue[0][1] / sum(weight for _, weight in self.queue)
        left = 0.9 * (self.end - time.monotonic())
        worker.record, worker.due = self.queue.popleft()[0], time.monotonic() + self.options.limit
        with suppress(OSError):  # If it has died, its pipe will say so next.
            worker.pipe.send((worker.record, min(share * len(self.workers), 0.5) * left))

    def listen(self, worker):
        try:
            kind, content = worker.pipe.recv()
        except (EOFError, OSError):
            worker.process.join(5)
            return self.replace(worker, "crashed", f"the process died with status {worker.process.exitcode}")
        if kind == "error":
            raise SystemExit(content)
        if kind == "ready":
            worker.ready, worker.failures = True, 0
            if self.queue is None:
                if len({record.device == "CPU" for record in (content[0][0], *self.done.values())}) > 1:
                    raise SystemExit(f"{self.options.csv} is of another kind of device; give --csv another path")
                self.queue = deque(task for task in content if task[0].key() not in self.done)
        elif kind == "progress":
            worker.record, worker.due = content, time.monotonic() + self.options.limit
        elif kind == "poisoned":
            self.replace(worker, "crashed", content)
        else:
            self.write(content)
            worker.record, worker.due = None, math.inf

    def replace(self, worker, outcome, detail):
        worker.stop()
        self.workers.remove(worker)
        if worker.record is not None:
            self.write(worker.record.stopped(outcome, detail))
        if worker.failures >= MOST_RESTARTS:
            raise SystemExit(f"workers can't start: {detail}")
        if self.queue is None or self.queue:
            self.workers.append(Worker(self.options, worker.failures + (not worker.ready)))


def report(records):
    """Prints what needs a look, and returns the exit status."""
    planted = [record for record in records if record.op == PLANTED]
    probed = [record for record in records if record.op != PLANTED]
    for record in probed:
        if record.outcome in (*FAULTS, "crashed", "timed out"):
            listed = " (as the catalog says)" if record.outcome == record.expected else ""
            print(f"{record.outcome}{listed}: {record.op}, {record.dtype}: {record.detail}")
    counts = Counter(record.outcome for record in probed)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    controls = sum(record.stock_varied == "yes" for record in probed)
    caught = [record.outcome for record in planted] == ["varies"]
    print(f"{sum(record.samples for record in probed)} samples. Stock PyTorch varied in {controls} rows.")
    print(f"The planted op was {'caught' if caught else 'MISSED'}.")
    if any(record.outcome in FAULTS and record.outcome != record.expected for record in probed):
        return 1
    return 2 if not caught or any(counts[outcome] for outcome in GAPS) else 0


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, cores = parser.add_argument, len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count()
    add("names", nargs="*", help="only ops with one of these in their name")
    add("--csv", type=Path, required=True, help="a line for each op and dtype, written as each ends")
    add("--resume", action="store_true", help="keep the CSV's settled lines, and probe only the other ops")
    add("--source", action="append", help=f"{', '.join(SOURCES)} or a file like sweep_extra.py; may be repeated")
    add("--dtypes", default="float32,bfloat16", help="for OpInfo (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], help="by default the GPU, where there is one")
    add("--workers", type=positive(int), default=min(max(cores * 3 // 4, 1), 12), help="default: %(default)s")
    add("--seconds", type=positive(float), default=170, help="for the whole sweep (default: %(default)s)")
    add("--limit", type=positive(float), default=90, help="seconds for one sample (default: %(default)s)")
    add("--runs", type=positive(int), default=5, help="calls to compare for an OpInfo sample (default: %(default)s)")
    add("--elements", type=positive(int), default=2**20, help="to enlarge inputs to (default: %(default)s)")
    options = parser.parse_args()
    options.source = options.source or SOURCES
    if options.runs < 2:
        parser.error("--runs is 1; give at least 2, since one run can't vary")
    for source in options.source:
        if source not in SOURCES and not Path(source).is_file():
            parser.error(f"--source {source!r} is no file; give one, or choose from {', '.join(SOURCES)}")
    try:
        earlier = read(options.csv) if options.resume else []
    except (OSError, ValueError, TypeError, csv.Error) as error:
        parser.error(f"can't resume from {options.csv} ({error}); give the CSV of an earlier sweep, or drop --resume")
    prepare_csv(parser, options.csv)
    return options, earlier


def read(path):
    """An earlier sweep's lines, without the planted op, which is probed in every run."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = [Record(**line) for line in csv.DictReader(file)]
    return [replace(record, samples=int(record.samples)) for record in records if record.op != PLANTED]


def is_settled(record):
    return record.outcome not in {*FAULTS, *GAPS, "could not run"} - {record.expected}


def main():
    (options, earlier), records = parse(), []
    kept = {record.key(): record for record in earlier if is_settled(record)}
    unsettled = {record.key(): record for record in earlier if not is_settled(record)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with options.csv.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [each.name for each in fields(Record)], lineterminator="\n")
        writer.writeheader()

        def write(record):
            before = unsettled.pop(record.key(), record)
            if record.outcome in GAPS:  # Only a finished probe clears a fault.
                record = min(record, before, key=lambda each: OUTCOMES.index(each.outcome))
            records.append(record)
            writer.writerow(asdict(record))
            file.flush()

        for record in kept.values():
            write(record)
        try:
            Sweep(options, write, kept).run()
        except SystemExit as reason:
            print(f"Error: {reason}", file=sys.stderr)
            return 2
        finally:
            for record in list(unsettled.values()):
                write(record)
    return report(records)


if __name__ == "__main__":
    sys.exit(main())
