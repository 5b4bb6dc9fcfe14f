"""How much longer a program's first step takes under the mode, with cold kernel caches and warm ones. Prints CSV.

Each figure is from a fresh process, and covers importing samebits and entering the mode, but not importing other
libraries or building the model. The default has cudnn.benchmark off, since tuning would lengthen its first step.
Exits with 1 if a target is missed, and with 2 if a program fails.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from arguments import positive

from samebits.tools.bench import targets

USUAL = ["pyg GIN compiled", "pyg GATv2 mini-batch", "pyg PNA mini-batch", "hf wav2vec2 ctc", "torch 26 EmbeddingBags"]
TARGETS = {"cold": 3.0, "warm": 0.5}  # seconds above the default's
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")
VARIANTS = ("default", "samebits")
COLUMNS = ["workload", "cache", "default_s", "samebits_s", "extra_s", "target_s", "verdict", "later_extra_s", "device"]


def time_here(name, variant, scale):
    import torch

    # The programs draw their inputs with samebits' help, so its import can't wait until the mode is entered.
    began = time.perf_counter()
    from samebits import set_seed
    from samebits.ops._core.draws import RandomDraw

    importing = time.perf_counter() - began if variant == "samebits" else 0
    from samebits.tools.bench.ordinary.programs import PROGRAMS

    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    program = PROGRAMS[name](RandomDraw(device=torch.device("cuda" if gpu else "cpu"), scale=scale))

    def now():
        if gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    began = now() - importing
    if variant == "samebits":
        set_seed(0)
    if program.compiled:
        program.fn = torch.compile(program.fn, dynamic=True)
    program(0)
    first = now()
    # Other sizes may need kernels that the first did not.
    for batch in range(1, len(program.batches)):
        program(batch)
    return {"first": first - began, "later": now() - first, "device": torch.cuda.get_device_name() if gpu else "CPU"}


def cold_then_warm(name, variant, scale):
    found = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = {variable: tempfile.mkdtemp(dir=folder) for variable in CACHES}
        for cache in TARGETS:
            command = [sys.executable, __file__, name, "--scale", str(scale), "--child", variant]
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
            if done.returncode:
                print(f"{name}, {variant}, {cache}:", *done.stderr.splitlines()[-8:], sep="\n  ", file=sys.stderr)
                break
            found[cache] = json.loads(done.stdout.splitlines()[-1])
    return found


def row(name, cache, default, ours, scale):
    line = {"workload": name, "cache": cache, "target_s": TARGETS[cache]}
    if not default or not ours:
        return line | {"verdict": "failed"}
    extra = ours["first"] - default["first"]
    seconds = {"default_s": default["first"], "samebits_s": ours["first"], "extra_s": extra}
    seconds["later_extra_s"] = ours["later"] - default["later"]
    if ours["device"] != "CPU" and scale == 1:
        line["verdict"] = "met" if extra <= TARGETS[cache] else "missed"
    return line | {key: f"{value:.2f}" for key, value in seconds.items()} | {"device": ours["device"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, help="as for `samebits bench --area ordinary`")
    parser.add_argument(
        "--jobs", type=positive(int), default=1, help="processes side by side; each needs a core or two"
    )
    parser.add_argument("--scale", type=positive(float), default=1.0, help="0.01 suits a CPU")
    parser.add_argument("--child", choices=VARIANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(time_here(options.names[0], options.child, options.scale)))
        return 0
    try:
        names = [target.workload for target in targets.select(options.names, ["ordinary"])]
    except ValueError as error:
        parser.error(str(error))
    writer, verdicts = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n"), set()
    writer.writeheader()
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {name: [pool.submit(cold_then_warm, name, each, options.scale) for each in VARIANTS] for name in names}
        for name, pair in runs.items():
            for cache in TARGETS:
                line = row(name, cache, *(run.result().get(cache) for run in pair), options.scale)
                verdicts.add(line.get("verdict"))
                writer.writerow(line)
                sys.stdout.flush()
    return 2 if "failed" in verdicts else int("missed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
