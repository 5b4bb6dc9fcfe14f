"""What the sandbox adds to a run, in a working folder of 100,000 files and 20 GB: python benchmarks/sandbox.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samebits.tools._sandbox.running import Sandbox

FILES, BYTES, RUNS, CALLS = 100_000, 20 * 10**9, 9, 2000
SAVE = ["sh", "-c", "cat data/0/0 > /dev/null; echo new > checkpoint"]
CHURN = [
    sys.executable,
    "-S",
    "-c",
    f"import os\nfor n in range({CALLS}): open(str(n), 'w').close(); os.remove(str(n))",
]


def seconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def measure(way, folder):
    os.environ["SAMEBITS_SANDBOX"] = way
    began = time.perf_counter()
    with Sandbox(folder) as sandbox:
        entering = time.perf_counter() - began

        def added(command):
            store = Path(tempfile.mkdtemp(dir=folder))
            return seconds(sandbox.run, command, os.environ, folder / "log", store) - seconds(subprocess.run, command)

        each_run = statistics.median(added(SAVE) for _ in range(RUNS))
        each_call = (statistics.median(added(CHURN) for _ in range(3)) - each_run) / (2 * CALLS)
        print(f"{sandbox.way},{entering:.2f},{each_run:.2f},{each_call * 1000:.2f}")


def main():
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as folder:
        os.chdir(work)
        for number in range(FILES):
            os.makedirs(f"data/{number // 1000}", exist_ok=True)
            with open(f"data/{number // 1000}/{number}", "wb") as file:
                file.truncate(BYTES // FILES)
        print("way,seconds_once,seconds_each_run,ms_each_change")
        for way in ("overlay", "journal"):
            measure(way, Path(folder))


if __name__ == "__main__":
    main()
