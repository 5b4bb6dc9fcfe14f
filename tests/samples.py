"""The ops' samples as the tests run them."""

import json
import random
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import methodcaller
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits
from samebits import catalog, ops
from samebits.catalog import lookup
from samebits.ops._core import backend
from samebits.ops._core.calls import forward
from samebits.ops._core.draws import Draw, RandomDraw
from samebits.ops._core.native import native
from samebits.ops._core.reference.columns import column_sum
from samebits.ops._core.samples import about, any_shape, full_size, samples, small, upto
from samebits.ops.random.reference import keyed

ENTRIES = {(across, entry.name): entry for across in lookup.LEVELS for entry in catalog.entries(across)}


def entry(sample):
    return ENTRIES[sample.across, sample.op]


def family(sample):
    return lookup.rows(sample.across)[sample.op]["family"]


def available(use):
    """Of every level. A test runs each in `overridden(across=sample.across)`."""
    found = (sample for across in lookup.LEVELS for sample in samples(use, across))
    return [x for x in found if find_spec("torchvision") or "torchvision" not in entry(x).functions[0]]


def label(sample):
    name = f"{sample.op} {sample.name}"
    return name if sample.across == "runs" else f"{sample.across} {family(sample)} {name}"


def path(sample):
    """What `usage.ran()` counts when our kernel serves it."""
    return f"{sample.op}/{sample.mechanism}".rstrip("/")


def is_portable(sample):
    """If not, it has no golden digest and is compared by value."""
    return "across_devices" in entry(sample).promises


def golden_place(sample):
    """The file of its golden digest, and its key there."""
    if sample.across == "runs":
        return Path(__file__).with_name("golden.json"), sample.name
    return Path(__file__).with_name("golden") / f"{sample.across}_{family(sample)}.json", f"{sample.op} {sample.name}"


def golden(sample):
    file, key = golden_place(sample)
    return json.loads(file.read_text())["digests"][key]


def output(call):
    """All that is compared, end to end."""
    result = call.fn(*call.args)
    parts = tree_leaves([result] * (call.with_result or not call.backward))
    parts = [x.detach() for x in (*parts, *(call.gradients(result) if call.backward else ()))]
    joined = parts[0] if len(parts) == 1 else torch.cat([x.flatten().to(parts[0].dtype) for x in parts])
    return joined if call.signed_zeros else native(torch.add, joined, 0)


def run(sample, device="cpu", wide=False):
    return output(sample(Draw(sample.name, device, wide)))


def gradients(fn, upstream, *inputs):
    """The result, then each input's gradient."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = fn(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, upstream)


def full_sized(*families):
    found = (x for x in available(full_size) if x.across == "runs")
    return {label(x): x for x in found if not families or family(x) in families}


def on_gpu(sample):
    """A function and all its inputs. That of a backward sample takes the result's gradient first."""
    torch.manual_seed(0)
    call = sample(RandomDraw(device="cuda"))
    if not call.backward:
        return call.fn, *call.args
    count = len(call.leaves())
    args = [x.detach() if at < count else x for at, x in enumerate(call.args)]

    def backward(upstream, *args):
        return gradients(lambda *leaves: call.fn(*leaves, *args[count:]), upstream, *args[:count])[1:]

    return backward, call.upstream(call.fn(*args)) if callable(call.upstream) else call.upstream, *args


class Sizes:
    """Picks the sizes of an `any_shape` sample."""

    def __init__(self, seed, any_width=False, odd=False, scale=1):
        self.random, self.any_width, self.odd, self.scale = random.Random(seed), any_width, odd, scale

    def length(self, most, least=1):
        most = max(round(most * self.scale), least)
        # Evenly half of the time, and else by magnitude, which reaches the short ones.
        even, by_magnitude = self.random.randint(least, most), round(least * (most / least) ** self.random.random())
        return self.random.choice([even, by_magnitude]) | self.odd

    def width(self, usual, multiple=1):
        return multiple * (self.random.randint(1, 2 * usual // multiple) | self.odd) if self.any_width else usual

    def build(self, sample, draw):
        args, options = tree_map_only(methodcaller, lambda pick: pick(self), (sample.args, sample.options))
        return replace(sample.builder(draw, *args, **options), with_result=True, signed_zeros=True)


def _column_sum(draw, *shape):
    def add(rows):
        backend.pick(column_sum, rows)(out := rows.new_empty(rows.size(1)), rows, len(rows))
        return out

    return forward(add, draw.values(*shape))


def _keyed(draw, rows, width):
    """Without the check of the weights, which reads what the kernel wrote."""
    keys = torch.arange(rows, device=draw.device)
    return forward(lambda x: backend.pick(keyed.draw, x)(x, keys, keys, 0, 0)[0], draw.values(rows, width).abs() + 1)


def _digest(draw, count):
    return forward(lambda x: torch.tensor(list(bytes.fromhex(samebits.digest(x)))), draw.values(count))


SMALL = available(small)
# These kernels serve no op of the catalog.
ANY_SHAPE = {label(sample): sample for sample in available(any_shape)} | {
    "column_sum": any_shape("", _column_sum, upto(9), upto(5000)),
    "keyed_sample": any_shape("", _keyed, upto(9), about(700)),
    "digest": any_shape("", _digest, upto(50_000)),
}

# Only a GPU reaches the first two, and only Hopper or Blackwell the third.
NOT_ON_A_CPU = {"digest._hash_chunks", "sketch._sketch_tiles", "grouped._clear_unwritten"}


@cache
def kernel_names():
    """By `Kernel`, as module.function."""
    from samebits.ops._core.kernels.launch import Kernel

    unreached = () if find_spec("torchvision") else ("roi", "roi_gather", "deform")
    paths = sorted(Path(ops.__file__).parent.glob("*/kernels/[a-z]*.py"))
    names = [f"samebits.ops.{path.parts[-3]}.kernels.{path.stem}" for path in paths if path.stem not in unreached]
    found = [x for name in names for x in vars(import_module(name)).values()]
    return {x: f"{x.jit.fn.__module__.rpartition('.')[2]}.{x.jit.fn.__name__}" for x in found if isinstance(x, Kernel)}
