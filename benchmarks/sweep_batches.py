"""Sweeps PyTorch's OpInfo samples for results that depend on the batch: python benchmarks/sweep_batches.py [OP ...]

Each sample is widened and then repeated along a dimension, at other scales. Where float64 shows that the copies don't
affect each other, they are rows, and each must have the bits that it has alone, with any strides, threads or grad mode.
It prints a line of CSV for each op and dtype, and exits with 1 if any differs under `across="batches"`.
"""

import argparse
import csv
import itertools
import random
import re
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial

import torch
from sweep_opinfo import NOT_ENLARGED, UNINITIALISED
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits
from samebits.errors import UnsupportedError
from samebits.tools.probe.survey.rows import threads

# Their results are draws, gradients or statistics of the batch, or are defined by strides.
WITHOUT_ROWS = re.compile(
    r"^(as_strided|bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|rand|uniform|_.*_backward)"
    r"|dropout|rrelu|_lowrank|jiterator|fractional_max|histogram"
)
# Their kernels trust sizes or integers that repeating would spoil.
TRUSTING = (*NOT_ENLARGED, "_batch_norm", "max_unpool", "repeat_interleave", "ctc_loss", "_unsafe_masked")
# Columns added to a wide matrix change none before them, but they are no batch.
FACTORIZED = ("geqrf", "linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex", "linalg.qr", "lu")
COPIES, WIDER = 7, 13
# More than PyTorch gives to one thread.
THREADED = 70_000
MOST_ELEMENTS = 40_000


def database():
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core

    # The import forbids setting backend flags, and each sample searches the stack for a unittest case.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    common_utils.extract_test_fn = core.extract_test_fn = lambda: None
    return {op.full_name: op for op in op_db}


def tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def is_float(x):
    return x.is_floating_point() or x.is_complex()


def on_floats(change, value):
    return tree_map_only(Tensor, lambda x: change(x) if is_float(x) else x, value)


def run(op, sample):
    args, options = sample
    with torch.no_grad():
        return tensors(op(*args, **options))


def ways_to_grow(sample):
    """Each is a list with a dimension, or None, for each of the sample's tensors."""
    all_of = tensors(sample)
    first, found = all_of[0], []
    for dim, size in enumerate(first.shape):
        from_end = [dim - first.dim() + x.dim() for x in all_of]
        for dims in ([dim] + [None] * (len(all_of) - 1), [dim] * len(all_of), from_end):
            fit = (d is not None and 0 <= d < x.dim() and x.size(d) == size for x, d in zip(all_of, dims, strict=True))
            way = [d if fits else None for d, fits in zip(dims, fit, strict=True)]
            found += [way] * (way not in found)
    return found


def along(sample, way, change):
    dims = iter(way)
    return tree_map_only(Tensor, lambda x: x if (dim := next(dims)) is None else change(x, dim), sample)


def copy_of(x, number):
    return x * (1 - number % COPIES / 17) if is_float(x) else x


def repeated(sample, way, copies):
    return along(
        sample, way, lambda x, dim: torch.cat([copy_of(x, n) for n in range(COPIES)] * (copies // COPIES), dim)
    )


def widened(op, sample):
    """Long enough for vectors and for sums in several orders, if the op takes that."""

    def noisy(x, dim):
        x = torch.cat([x] * WIDER, dim)
        return x * torch.empty(x.shape, dtype=x.dtype.to_real()).uniform_(0.7, 1) if is_float(x) else x

    last = tensors(sample)[0].dim() - 1
    for way in (way for way in reversed(ways_to_grow(sample)) if way[0] == last):
        with suppress(Exception):
            wide = along(sample, way, noisy)
            if max(x.numel() for x in tensors(wide) + run(op, wide)) <= MOST_ELEMENTS:
                return wide
    return sample


def part(results, alone, number):
    """One copy's share of a batch's results. One that has not grown is no row's."""
    pairs = []
    for whole, own in zip(results, alone, strict=True):
        dims = [d for d in range(own.dim()) if whole.size(d) != own.size(d)] if whole.dim() == own.dim() else []
        if len(dims) == 1 and own.numel() and whole.size(dims[0]) % (COPIES * own.size(dims[0])) == 0:
            pairs.append((whole.narrow(dims[0], number * own.size(dims[0]), own.size(dims[0])), own))
    return pairs


def rows_of(op, sample, way, copies=COPIES):
    """Some copies' results in the batch, each beside its result alone."""
    results = run(op, repeated(sample, way, copies))
    alone = {n: run(op, along(sample, way, lambda x, _, n=n: copy_of(x, n))) for n in (0, copies - 4, copies - 1)}
    return [pair for n, own in alone.items() for pair in part(results, own, n)]


def has_rows(op, sample, way):
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        with suppress(Exception):
            wide = on_floats(lambda x, dtype=dtype: x.to(dtype.to_complex() if x.is_complex() else dtype), sample)
            pairs = rows_of(op, wide, way)
            scale = max(float(b.nan_to_num(0, 0, 0).abs().max()) if is_float(b) else 0 for _, b in pairs)
            return all(torch.allclose(a, b, 0, tolerance * scale * is_float(b), equal_nan=True) for a, b in pairs)
    return False


def same(pairs):
    def bits(x):
        x = x.resolve_conj().resolve_neg()
        x = torch.view_as_real(x) if x.is_complex() else x
        return (x.masked_fill(x.isnan(), torch.nan) if is_float(x) else x).flatten().contiguous().view(torch.uint8)

    return all(a.shape == b.shape and (not a.numel() or torch.equal(bits(a), bits(b))) for a, b in pairs)


def reordered(order, x):
    order = order(x.dim())
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])


LAYOUTS = {
    "strides": partial(reordered, lambda rank: list(reversed(range(rank)))),
    "channels last": partial(reordered, lambda rank: [0, *range(2, rank), 1] if rank > 2 else list(range(rank))),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "alignment": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def differences(op, sample, way):
    found = set() if same(rows_of(op, sample, way)) else {"batch"}
    batch = repeated(sample, way, COPIES)
    expected = run(op, batch)
    for name, lay_out in LAYOUTS.items():
        try:
            results = run(op, on_floats(lay_out, batch))
        except RuntimeError:
            continue  # Views and some kernels need certain strides.
        found |= set() if same(zip(results, expected, strict=True)) else {name}
    with suppress(RuntimeError):  # Not every argument may require a gradient.
        args, options = batch
        results = tensors(op(on_floats(lambda x: x.detach().requires_grad_(), args[0]), *args[1:], **options))
        found |= set() if same(zip(map(Tensor.detach, results), expected, strict=True)) else {"gradients"}
    copies = COPIES * min(THREADED // max(x.numel() for x in tensors(batch) + expected) + 1, 200)
    found |= set() if same(rows_of(op, sample, way, copies)) else {"batch"}
    if not expected[0].is_cuda:
        large = repeated(sample, way, copies)
        with threads(3):
            results = run(op, large)
        found |= set() if same(zip(results, run(op, large), strict=True)) else {"threads"}
    return found


def cases(op, dtype, most):
    """Samples, each with the way in which it has rows. Tried on the CPU, since a bad index ends a GPU's process."""
    torch.manual_seed(0)
    made_in = dtype if op.supports_dtype(dtype, "cpu") else torch.float32
    found = [((x.input, *x.args), x.kwargs) for x in itertools.islice(op.sample_inputs("cpu", made_in), 200)]
    random.Random(0).shuffle(found)
    for number, sample in enumerate(found[: 6 * most]):
        dense = tensors(sample) and all(x.layout == torch.strided for x in tensors(sample))
        # Batch norm's channels would pass for rows in training, which is outside the promise.
        wanted = "device" not in sample[1] and not sample[1].get("training")
        if dense and wanted and 0 < tensors(sample)[0].numel() <= MOST_ELEMENTS:
            sample = widened(op, tree_map_only(Tensor, Tensor.contiguous, sample))
            ways = ways_to_grow(sample)
            if op.full_name in FACTORIZED:
                ways = [way for way in ways if way[0] < tensors(sample)[0].dim() - 2]
            # Mostly the first dimension, but any may be the batch.
            way = next((way for way in (ways[::-1] if number % 3 == 2 else ways) if has_rows(op, sample, way)), None)
            if way is not None:
                yield on_floats(lambda x: x.to(dtype) if x.dtype == made_in else x, sample), way


def verdict(op, found, across):
    """What differs, "refused", or "same"."""
    seen, ran, refused = set(), False, False
    with samebits.reproducible(across=across):
        for sample, way in found:
            try:
                seen |= differences(op, sample, way)
                ran = True
            except UnsupportedError:
                refused = True
            except Exception as error:
                seen.add(f"{type(error).__name__}: {str(error)[:80]}")
    return "differs: " + "; ".join(sorted(seen)) if seen else "same" if ran and not refused else "refused"


def sweep(op, dtype, device, most):
    """The number of samples with rows, and the verdicts at the default level and across batches."""
    if op.full_name in UNINITIALISED or WITHOUT_ROWS.search(op.full_name) or any(x in op.full_name for x in TRUSTING):
        return 0, "not swept", "not swept"
    with threads(1), warnings.catch_warnings(action="ignore"):
        found = tree_map_only(Tensor, lambda x: x.to(device), list(itertools.islice(cases(op, dtype, most), most)))
        found = [case for case in found if runs(op, *case)]
        if not found:
            return 0, "no rows", "no rows"
        return len(found), verdict(op, found, "runs"), verdict(op, found, "batches")


def runs(op, sample, way):
    with suppress(Exception):
        return bool(rows_of(op, sample, way))
    return False


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="OpInfo's names; all of them by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], choices=DTYPES)
    parser.add_argument("--samples", type=int, default=4, help="with rows, for each op and dtype")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no op is begun")
    options, start = parser.parse_args(arguments), time.monotonic()
    ops, counts, out = database(), Counter(), csv.writer(sys.stdout, lineterminator="\n")
    if unknown := sorted(set(options.ops) - set(ops)):
        parser.error(f"OpInfo has no {', '.join(unknown)}; give names such as cumsum or nn.functional.gelu")
    out.writerow(["op", "dtype", "device", "torch", "samples", "default", "batches"])
    for name, dtype in itertools.product(options.ops or ops, options.dtypes):
        if time.monotonic() - start < options.seconds and ops[name].supports_dtype(
            getattr(torch, dtype), options.device
        ):
            row = sweep(ops[name], getattr(torch, dtype), options.device, options.samples)
            out.writerow([name, dtype, options.device, torch.__version__, *row])
            sys.stdout.flush()
            counts[row[2].partition(":")[0]] += 1
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()), file=sys.stderr)
    return int("differs" in counts)


DTYPES = ["float32", "bfloat16", "float16", "float64", "complex64"]

if __name__ == "__main__":
    sys.exit(main())
