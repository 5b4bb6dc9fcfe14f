"""Sweeps PyTorch's OpInfo samples across hardware: python benchmarks/sweep_hardware.py [OP ...]

Each op runs forward and backward, and is portable, refused, or refused for some samples. What runs must be as close to
float64 as PyTorch, and have the same bits with other threads and strides, under a dispatch mode, on a GPU if there is
one, and in each process that `--against` describes. It prints a line of CSV for each op and dtype, with the default
level as a control, and exits with 1 if any differs, is wrong or crashes.
"""

import argparse
import csv
import hashlib
import itertools
import os
import pickle
import random
import re
import shlex
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cache
from unittest import mock

import sweep_batches as batches
import sweep_devices
import torch
from sweep_batches import is_float, on_floats, tensors
from sweep_opinfo import UNINITIALISED
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import samebits
from samebits.errors import SamebitsError, UnsupportedError
from samebits.ops._core.draws import Draw
from samebits.tools.bench.worker import Worker
from samebits.tools.probe.survey.rows import threads

DRAWS = re.compile(
    r"^(bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|rand|uniform)"
    r"|dropout|rrelu|_lowrank|fractional_max|attention"
)
# Which of equal values they pick is open.
TIES = re.compile("sort|topk|kthvalue|median|mode")
# A vector's sign is open, so only the values count, at this place among the results.
VALUES_AT = {"svd": 1, "linalg.svd": 1, "linalg.eigh": 0}
BY_STRIDES = re.compile("as_strided|resize")
# Their derivative takes another way under a mode, but the same on a GPU as on a CPU.
BY_MODE = ("prod", "masked.prod")
# PyTorch's kernels for these trust sizes that growing would spoil.
TRUSTING = (*batches.TRUSTING, "flash_attention")
NOT_COMPARED = ("rand_like",)  # OpInfo's entry calls another op in some releases.
OWN_GRADIENTS = ("cholesky_solve",)  # Our derivative is that of another release.
# A result may be this many roundings of its largest element off, beside twice PyTorch's error.
ROUNDINGS = 4
LEVELS = ("runs", "hardware")
COLUMNS = ("op", "dtype", "torch", "samples", "compared", "default", "hardware", "detail")


class Repeated(tuple):
    """A sample that holds copies of itself. Its ties and singular matrices make it no test of accuracy."""


class Watching(TorchDispatchMode):
    """Under a mode, some of PyTorch's formulas take the way that they take on a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def results(op, sample):
    """The op's results, and then the gradients of its arguments."""
    args, options = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), tuple(sample))
    if any(part in op.full_name for part in ("norm", "embedding")):  # They update running statistics or weights.
        args, options = tree_map_only(Tensor, lambda x: x if x.requires_grad else x.clone(), (args, options))
    torch.default_generator.manual_seed(0)
    outputs = op(*args, **options)
    outputs = tensors(torch.tensor(outputs) if isinstance(outputs, bool | int | float) else outputs)
    outputs = [x if x.layout == torch.strided else x.to_dense() for x in outputs]
    ends, leaves = ([x for x in each if x.requires_grad] for each in (outputs, tensors((args, options))))
    if ends and leaves:
        draw = Draw("upstream")
        upstream = [draw.between(-1, 1, *x.shape, dtype=torch.bfloat16).to(x.device, x.dtype) for x in ends]
        outputs += tensors(torch.autograd.grad(ends, leaves, upstream, allow_unused=True))
    return [x.detach().to_dense().cpu().resolve_conj().resolve_neg() for x in outputs]


def digest(found):
    """Which NaN comes out is not promised."""
    hashed = hashlib.sha256(repr([(x.dtype, *x.shape) for x in found]).encode())
    for x in (torch.view_as_real(x) if x.is_complex() else x for x in found if x.numel()):
        x = x.masked_fill(x.isnan(), torch.nan) if is_float(x) else x
        hashed.update(torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()[:16]


def changed(change, sample):
    return on_floats(lambda x: change(x.detach()).requires_grad_(x.requires_grad), tuple(sample))


def enlarged(op, sample):
    """Repeated until threads share the work, if the op takes that."""
    for way in batches.ways_to_grow(sample):
        with suppress(Exception):
            sizes = [
                max(x.numel() for x in tensors(each) + batches.run(op, each))
                for each in (sample, batches.repeated(sample, way, 7))
            ]
            if sizes[0] < sizes[1] <= 7 * sizes[0]:
                large = batches.repeated(sample, way, 7 * min(batches.THREADED // sizes[1] + 1, 300))
                return [large] * bool(batches.run(op, large))
    return []


def cases(op, dtype, most):
    """Samples that stock PyTorch can run. Every other one is widened, and the first is also enlarged."""
    torch.manual_seed(0)
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    made = itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=grad), 200)
    samples = [((x.input, *x.args), x.kwargs) for x in made]
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda sample: any(x.numel() < 2 for x in tensors(sample)[:1]))
    found = []
    for number, sample in enumerate(samples[:most]):
        dense = tensors(sample) and all(x.layout == torch.strided for x in tensors(sample))
        grows = dense and not any(part in op.full_name for part in TRUSTING) and not BY_STRIDES.search(op.full_name)
        grown = [batches.widened(op, sample) if grows and number % 2 == 0 else sample]
        large = enlarged(op, grown[0]) if grows and number == 0 else []
        found += filter(None, (runnable(op, each) for each in grown))
        found += map(Repeated, filter(None, (runnable(op, each) for each in large)))
    return found


def runnable(op, sample):
    """Some ops, such as eig, reject a random gradient."""
    for backward in (True, False):
        each = tree_map_only(Tensor, lambda x, on=backward: x.detach().requires_grad_(x.requires_grad and on), sample)
        with suppress(Exception):
            return each if results(op, each) else None
    return None


def variations(op, sample):
    """By name, the digests of other ways to make the same call in this process."""
    with threads(3):
        yield "threads", digest(results(op, sample))
    if op.full_name not in BY_MODE:
        with Watching():
            watched = results(op, sample)
        yield "dispatch mode", digest(watched)
    if not (BY_STRIDES.search(op.full_name) or DRAWS.search(op.full_name)):
        with suppress(RuntimeError):  # Views and some kernels need certain strides.
            yield "strides", digest(results(op, changed(batches.LAYOUTS["strides"], sample)))
    if torch.cuda.is_available() and op.supports_dtype((tensors(sample) or [torch.ones(())])[0].dtype, "cuda"):
        yield "GPU", digest(results(op, sweep_devices.on_device(sample, "cuda")))


def is_wrong(op, sample, ours):
    if isinstance(sample, Repeated):
        return False
    stock = results(op, sample)
    if [(x.dtype, x.shape) for x in ours] != [(x.dtype, x.shape) for x in stock]:
        return True
    if DRAWS.search(op.full_name):
        return False
    try:
        exact = results(op, changed(lambda x: x.to(torch.complex128 if x.is_complex() else torch.float64), sample))
        exact = exact if [x.shape for x in exact] == [x.shape for x in stock] else stock
    except Exception:
        exact = stock
    # A result of one or two numbers may be small by cancellation, and PyTorch's error small by luck.
    inputs = [
        x.detach().nan_to_num(0, 0, 0).abs().max()
        for x in tensors(tuple(sample))
        if is_float(x) and x.numel() and x.layout == torch.strided
    ]
    triples = list(zip(ours, stock, exact, strict=True))[: 1 if op.full_name in OWN_GRADIENTS else None]
    triples = [triples[VALUES_AT[op.full_name]]] if op.full_name in VALUES_AT else triples
    judged = (each for each in triples if is_float(each[0]) or not TIES.search(op.full_name))
    return not all(is_close(*each, max(inputs, default=0) * (each[0].numel() <= 2)) for each in judged)


def is_close(ours, stock, exact, scale):
    if not is_float(ours) or not ours.numel():
        return torch.equal(ours, stock) or torch.equal(ours, exact)
    rounding = torch.finfo(ours.dtype).eps
    wide = (torch.view_as_real(x.cdouble()) if ours.is_complex() else x.double() for x in (ours, stock, exact))
    ours, stock, exact = wide
    agrees = (ours == stock) | (ours == exact) | ours.isnan() & (stock.isnan() | exact.isnan())
    stocks_error, largest = ((x.nan_to_num(0, 0, 0).abs().max()) for x in (stock - exact, exact))
    return bool(
        (agrees | ((ours - exact).abs() <= 2 * stocks_error + ROUNDINGS * rounding * max(largest, scale))).all()
    )


def digests(op, samples, across):
    """For each sample its digest, or why it has none."""
    found = []
    with samebits.reproducible(across=across):
        for sample in samples:
            try:
                found.append(digest(results(op, sample)))
            except UnsupportedError as error:
                found.append(f"refused: {str(error).partition(' is not known')[0]}")
            except Exception as error:
                found.append(raised(error))
    return found


def faults(op, samples, found, across, traced):
    """What this process can show about the samples that ran."""
    seen = {each for each in found if each.startswith("raised")}
    ran = [(sample, each) for sample, each in zip(samples, found, strict=True) if ":" not in each]
    outputs = []
    with samebits.reproducible(across=across):
        for sample, expected in ran:
            try:
                outputs.append((sample, results(op, sample)))
                seen |= {name for name, other in variations(op, tuple(sample)) if other != expected}
                if traced and not isinstance(sample, Repeated) and (parting := sweep_devices.parting(op, sample)):
                    seen.add(f"a GPU's ops ({parting})")
            except Exception as error:
                seen.add(raised(error))
    return seen | {"wrong" for sample, ours in outputs if across == "hardware" and is_wrong(op, sample, ours)}


def raised(error):
    return f"raised: {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"


@cache
def database():
    return batches.database()


def names(dtypes):
    """Each op, with those of the dtypes that it takes."""
    ops = (op for op in database().values() if op.full_name not in UNINITIALISED)
    return {op.full_name: [x for x in dtypes if op.supports_dtype(getattr(torch, x), "cpu")] for op in ops}


def examine(name, dtype, most, traced):
    """By level, the samples' digests and what differs. Then the samples, for other processes."""
    op, pickled = database()[name], None
    with threads(1), warnings.catch_warnings(action="ignore"):
        samples = cases(op, getattr(torch, dtype), most)
        found = {across: digests(op, samples, across) for across in LEVELS}
        seen = {"runs": set(), "hardware": faults(op, samples, found["hardware"], "hardware", traced)}
        if any(":" not in each for each in found["hardware"]):
            seen["runs"] = faults(op, samples, found["runs"], "runs", False)
            with suppress(Exception):  # An argument may be a function.
                pickled = pickle.dumps(samples)
    return found, seen, pickled


def repeat(name, pickled):
    """The digests by level, unless this release lacks the op or one of its arguments."""
    with threads(1), warnings.catch_warnings(action="ignore"), suppress(Exception):
        op, samples = database()[name], pickle.loads(pickled)
        if not any(":" in each for each in digests(op, samples, "runs")):
            return {across: digests(op, samples, across) for across in LEVELS}
    return {}


class Process(Worker):
    """One with these variables set. A crash costs one line, and the next call starts it anew."""

    def __init__(self, settings=""):
        super().__init__()
        # Spinning threads would take most of the time on a busy machine.
        words = ("OMP_WAIT_POLICY=passive", *shlex.split(settings))
        self.settings, self.variables = settings, dict(each.split("=", 1) for each in words)

    def __call__(self, function, *args):
        # A spawned process takes over its parent's path.
        path = [*filter(None, self.variables.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
        with mock.patch.dict(os.environ, self.variables), mock.patch.object(sys, "path", path):
            return self.call(f"sweep_hardware:{function.__name__}", *args)


def verdict(found, seen):
    refusals = sorted({each.removeprefix("refused: ") for each in found if each.startswith("refused")})
    if seen:
        return "wrong" if "wrong" in seen else "differs", "; ".join(sorted(seen))
    if not refusals:
        return "portable" if found else "no samples", ""
    return "refused" if all(":" in each for each in found) else "refused in part", "; ".join(refusals)


def sweep(name, dtype, options, here, others):
    """The rest of the op's line. `here` and `others` each call a function in one process."""
    found, seen, pickled = here(examine, name, dtype, options.samples, options.trace)
    answers = {
        label: other(repeat, name, pickled) for label, other in others.items() if pickled and name not in NOT_COMPARED
    }
    for label, theirs in answers.items():
        for across in theirs:
            pairs = zip(found[across], theirs[across], strict=True)
            seen[across] |= {f"{label} ({b})" if ":" in b else label for a, b in pairs if a != b and ":" not in a}
    control = "differs" if seen["runs"] else "same" if any(":" not in each for each in found["hardware"]) else ""
    return len(found["runs"]), sum(map(bool, answers.values())), control, *verdict(found["hardware"], seen["hardware"])


def release():
    return str(torch.__version__)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="OpInfo's names; all of them by default")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], choices=[*batches.DTYPES, "int64"])
    parser.add_argument("--samples", type=int, default=4, help="for each op and dtype")
    parser.add_argument(
        "--against", nargs="*", default=["ATEN_CPU_CAPABILITY=default"], metavar="'NAME=VALUE ...'",
        help="the variables of each other process, such as a PYTHONPATH with another torch (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--trace", action="store_true", help="also compare the ops that fake CPU and GPU tensors reach")
    options = parser.parse_args(arguments)
    if bad := [each for each in options.against if not all("=" in word for word in shlex.split(each))]:
        parser.error(f"--against has {bad[0]!r}; give variables, such as ATEN_CPU_CAPABILITY=avx2")
    return parser, options


def main(arguments=None):
    (parser, options), counts, out = parse(arguments), Counter(), csv.writer(sys.stdout, lineterminator="\n")
    with ExitStack() as processes:
        here, *others = (Process(settings) for settings in ("", *options.against))
        for process in (here, *others):
            processes.callback(process.stop)
        ops = here(names, options.dtypes)
        if unknown := sorted(set(options.ops) - set(ops)):
            parser.error(f"OpInfo has no {', '.join(unknown)}; give names such as cumsum or nn.functional.gelu")
        labelled = {x.settings if x(release) == release() else f"torch {x(release)}": x for x in others}
        out.writerow(COLUMNS)
        for name, dtype in [(op, each) for op in options.ops or ops for each in ops[op]]:
            try:
                row = sweep(name, dtype, options, here, labelled)
            except SamebitsError as error:
                row = 0, 0, "", "crashed", str(error)
            out.writerow([name, dtype, release(), *row])
            sys.stdout.flush()
            counts[row[-2]] += 1
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()), file=sys.stderr)
    return int(bool({"differs", "wrong", "crashed"} & set(counts)))


if __name__ == "__main__":
    sys.exit(main())
