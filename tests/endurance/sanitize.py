"""The calls of stress.py under compute-sanitizer: python -m tests.endurance.sanitize [NAME ...]

Prints CSV: for each tool and call, a line for each place that the tool objects to, or one that is empty of them. Exits
with 1 if it objects to a kernel of ours, and with 2 if a call did not run. Reports of other kernels are listed too,
since one that reads unwritten memory may be reading an output of ours.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from tests.endurance import stress
from tests.samples import kernel_names

TOOLS = ("initcheck", "racecheck", "memcheck")
# The first call may put its launches off while it compiles.
REPEATS = 2
MARK = "========= "
PLACE = re.compile(r" at (?P<kernel>.+?)\+0x[0-9a-f]+(?: in (?P<place>\S+))?")
NO_FINDINGS = ("COMPUTE-SANITIZER", "ERROR SUMMARY", "RACECHECK SUMMARY", "Target application returned")


def findings(lines):
    """Each call that ended, with how often each (finding, kernel, place) came before it. What is left has no call."""
    reports, report = Counter(), None

    def close():
        nonlocal report
        if report is not None:
            finding = re.sub(r"0x[0-9a-f]+", "an address", PLACE.sub("", report[0]))
            found = next(filter(None, map(PLACE.search, report)), None)
            reports[finding, found["kernel"] if found else "", os.path.basename((found and found["place"]) or "")] += 1
        report = None

    for line in lines:
        text = line.removeprefix(MARK).rstrip()
        if line.startswith('"'):
            close()
            yield next(csv.reader([line]))[0], reports.copy()
            reports.clear()
        elif line.startswith(MARK + " ") and report is not None:
            report.append(text)
        elif line.startswith(MARK) and text:
            close()
            report = None if text.startswith(NO_FINDINGS) else [text]
    close()
    if reports:
        yield "", reports


class Sanitizer:
    def __init__(self, program, shapes):
        self.program, self.shapes, self.lock = program, shapes, Lock()
        self.ours = {name.partition(".")[2] for name in kernel_names().values()}
        self.writer = csv.writer(sys.stdout, lineterminator="\n")
        self.writer.writerow(["tool", "call", "reports", "ours", "finding", "kernel", "place"])

    def run(self, tool, names):
        """The exit statuses that these calls earn."""
        # PyTorch's allocator would hide overruns inside its large blocks, and hand out memory that was written before.
        environ = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        # With a limit, one kernel's reports would hide all later ones.
        command = [self.program, "--tool", tool, "--print-limit", "0", "--show-backtrace", "no"]
        command += [
            sys.executable,
            "-m",
            stress.__name__,
            "--idle",
            f"--repeats={REPEATS}",
            f"--shapes={self.shapes}",
            *names,
        ]
        statuses, left = set(), set(names)
        with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True, errors="replace") as process:
            for call, reports in findings(process.stdout):
                left.discard(call)
                rows = [
                    [tool, call, count, "yes" if kernel in self.ours else "no", finding, kernel[:120], place]
                    for (finding, kernel, place), count in reports.items()
                ]
                statuses |= {1 for row in rows if row[3] == "yes"}
                with self.lock:
                    self.writer.writerows(rows or [[tool, call, 0, "", "", "", ""]])
                    sys.stdout.flush()
        if left or process.returncode:
            print(f"{tool} ended with status {process.returncode}, and {len(left)} calls left.", file=sys.stderr)
            statuses.add(2)
        return statuses


def main(arguments=None):
    parser = stress.parser_for(__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="may be repeated; by default all three")
    options = parser.parse_args(arguments)
    names = stress.choose(parser, options)
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        parser.error(f"compute-sanitizer is neither on PATH nor in {toolkit}; it comes with the CUDA toolkit")
    sanitizer, workers = Sanitizer(program, options.shapes), min(options.workers, len(names))
    with ThreadPoolExecutor(workers) as pool:
        shares = [names[worker::workers] for worker in range(workers)]
        runs = [pool.submit(sanitizer.run, tool, share) for tool in options.tool or TOOLS for share in shares]
        return min(set().union(*(run.result() for run in runs)), default=0)


if __name__ == "__main__":
    sys.exit(main())
