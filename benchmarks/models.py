"""Trains unmodified models twice by default and twice under the mode: python benchmarks/models.py --csv RESULTS.csv

Each run has a process of its own, which starts with empty kernel caches. Exits with 1 if the mode's runs end in
different weights, a language model's loss strays from the default's or, on a GPU at full size, a target is missed; and
with 2 if a model fails to train.
"""

import argparse
import csv
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from arguments import prepare_csv

from samebits.errors import SamebitsError
from samebits.tools.bench.targets import caveats
from samebits.tools.bench.worker import Worker

LANGUAGE = ("llama", "qwen3_moe", "qwen3_next", "mamba2")
MODELS = ("deeplabv3", "mask_rcnn", "rt_detr", "unet3d", "ctc_speech", *LANGUAGE)
VARIANTS = ("default", "samebits")
WARM_UP, STEPS, LANGUAGE_STEPS = 3, 20, 50
MOST_TIME, MOST_MEMORY, MOST_LOSS_GAP = 1.05, 1.1, 0.02
COLUMNS = (
    *("model", "steps", "small", "verdict", "samebits_digests", "default_digests", "default_varied"),
    *("default_ms", "samebits_ms", "time_ratio", "default_peak_mib", "samebits_peak_mib", "memory_ratio"),
    *("loss_gap", "default_loss_gap", "kernels", "message", "device", "torch", "default_losses", "samebits_losses"),
)


def ask(worker, name, *args):
    return worker.call(f"models_training:{name}", *args)


def train(model, steps, workers, caches, options):
    """What each run ended with, and the timed runs' steps. Each variant has a timed worker and an untimed one."""

    def start(key):
        variant, timed = key
        ask(workers[key], "cache_in", f"{caches}/{variant}-{timed}")
        ask(workers[key], "begin", model, variant, options.device, options.small)
        ask(workers[key], "steps", WARM_UP if timed else steps)
        ask(workers[key], "reset_peak")

    # All that isn't timed overlaps: imports, compiling and the untimed runs. Those so train on a contended device.
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(start, workers))
        times = {variant: [] for variant in VARIANTS}
        for step in range(steps - WARM_UP):
            for variant in VARIANTS[:: -1 if step % 2 else 1]:
                times[variant] += ask(workers[variant, True], "steps", 1)
        return dict(zip(workers, pool.map(lambda worker: ask(worker, "finish"), workers.values()), strict=True)), times


def gap(run, default):
    """The most that two loss curves differ at any step, as a share of the default's loss."""
    return max(abs(a - b) / abs(b) for a, b in zip(run["losses"], default["losses"], strict=True))


def conclude(ends, times, small, must_follow=False):
    """A line of the CSV. `must_follow` is for models whose training is steady enough to compare step by step."""
    if len({end["start"] for end in ends.values()}) > 1:
        raise SamebitsError("the runs began with different weights, so they can't be compared")
    default, ours = (ends[variant, True] for variant in VARIANTS)
    digests = {variant: [ends[variant, timed]["digest"] for timed in (True, False)] for variant in VARIANTS}
    line = {f"{variant}_digests": " ".join(digests[variant]) for variant in VARIANTS}
    line |= {f"{variant}_ms": statistics.median(times[variant]) for variant in VARIANTS}
    line |= {f"{variant}_peak_mib": ends[variant, True]["peak_mib"] for variant in VARIANTS}
    line |= {"device": ours["device"], "torch": ours["torch"], "kernels": " ".join(ours["kernels"])}
    line["default_varied"] = "yes" if len(set(digests["default"])) > 1 else "no"
    line["time_ratio"] = line["samebits_ms"] / line["default_ms"]
    line["verdict"] = "same" if len(set(digests["samebits"])) == 1 else "different"
    line |= {f"{name}_losses": " ".join(f"{loss:.5g}" for loss in ends[name, True]["losses"]) for name in VARIANTS}
    line |= {"loss_gap": gap(ours, default), "default_loss_gap": gap(ends["default", False], default)}
    if must_follow and line["verdict"] == "same" and not line["loss_gap"] <= MOST_LOSS_GAP:
        line["verdict"] = "same, strayed"
    if default["peak_mib"] is not None:
        line["memory_ratio"] = ours["peak_mib"] / default["peak_mib"]
        if line["verdict"] == "same" and not small:
            met = line["time_ratio"] <= MOST_TIME and line["memory_ratio"] <= MOST_MEMORY
            line["verdict"] = "same, met" if met else "same, missed"
    return line


def sentence(line):
    if line["verdict"] == "failed":
        return f"{line['model']}: failed: {line['message']}"
    memory = f", {line['memory_ratio']:.2f}x the memory" if "memory_ratio" in line else ""
    control = "varied" if line["default_varied"] == "yes" else "did not vary"
    return (
        f"{line['model']}: {line['verdict']}; {line['time_ratio']:.2f}x the time{memory}. "
        f"The default {control}. The loss is within {line['loss_gap']:.2%} of the default's. "
        f"Our kernels: {line['kernels'] or 'none'}. {line['message']}"
    ).rstrip()


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}; by default all")
    parser.add_argument("--csv", type=Path, required=True, help="a line for each model, written as each ends")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}, or {LANGUAGE_STEPS} for a language model")
    parser.add_argument("--small", action="store_true", help="inputs and models that suit a CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default the GPU, where there is one")
    options = parser.parse_args()
    for model in options.models:
        if model not in MODELS:
            parser.error(f"no model is called {model!r}; choose from {', '.join(MODELS)}")
    if options.steps is not None and options.steps <= WARM_UP:
        parser.error(f"--steps is {options.steps}; give more than the {WARM_UP} that warm up")
    prepare_csv(parser, options.csv)
    return options


def main():
    options, verdicts = parse(), set()
    workers = {(variant, timed): Worker() for variant in VARIANTS for timed in (True, False)}

    def stop():
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(Worker.stop, workers.values()))

    with ExitStack() as stack:
        caches = stack.enter_context(TemporaryDirectory(prefix="samebits-caches-"))
        stack.callback(stop)
        file = stack.enter_context(options.csv.open("w", encoding="utf-8", newline=""))
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for model in options.models or MODELS:
            steps = options.steps or (LANGUAGE_STEPS if model in LANGUAGE else STEPS)
            line = {"model": model, "steps": steps, "small": "yes" if options.small else "no"}
            line["message"] = " ".join(caveats([model]))
            try:
                line |= conclude(*train(model, steps, workers, caches, options), options.small, model in LANGUAGE)
            except SamebitsError as error:
                line |= {"verdict": "failed", "message": str(error).strip().partition("\n")[0]}
                stop()  # The error may have broken a CUDA context.
            writer.writerow({key: f"{v:.5g}" if isinstance(v, float) else v for key, v in line.items()})
            file.flush()
            print(sentence(line), flush=True)
            verdicts.add(line["verdict"])
    return 1 if verdicts & {"different", "same, strayed", "same, missed"} else 2 if "failed" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
