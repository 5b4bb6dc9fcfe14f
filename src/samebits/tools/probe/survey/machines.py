"""The digests by which a survey compares an entry across hardware. They are taken in a worker process."""

import ctypes

import torch
from xxhash import xxh3_64

from samebits.catalog import Entry
from samebits.mode.scope import reproducible
from samebits.ops._core.calls import Unavailable
from samebits.ops._core.draws import Draw
from samebits.ops._core.samples import samples, small
from samebits.runtime import usage
from samebits.runtime.inspection import tensors_among
from samebits.tools.probe.survey.findings import Digests
from samebits.tools.probe.survey.rows import threads
from samebits.values.bits import packed


def digests(entry: Entry, places: dict[str, tuple[str, int]]) -> Digests | str:
    """Of all its small samples, with each device and thread count. Or what this machine lacks to run them."""
    before = usage.ran()
    try:
        ours = {name: _digest(entry, "hardware", *place) for name, place in places.items()}
    except Unavailable as lack:
        return str(lack)
    mechanisms = tuple(sorted(name for name in usage.ran() - before if "/" in name))
    try:
        control = {name: _digest(entry, "runs", *place) for name, place in places.items()}
    except RuntimeError:
        control = {}  # The level serves some calls that PyTorch doesn't.
    return Digests(ours, control, mechanisms, torch.backends.cpu.get_cpu_capability())


def _digest(entry: Entry, across: str, device: str, count: int) -> str:
    hashed = xxh3_64()
    for sample in (each for each in samples(small, "hardware") if each.op == entry.name):
        with reproducible(across=across), threads(count):
            call = sample(Draw(sample.name, device))
            result = call.fn(*call.args)
            parts = tensors_among([result, call.gradients(result) if call.backward else ()])
        for part in (x.detach().to_dense().cpu() for x in parts):
            # A NaN's sign and payload are not promised.
            values = packed(part.masked_fill(part.isnan(), torch.nan) if part.is_floating_point() else part)
            hashed.update(ctypes.string_at(values.data_ptr(), values.nbytes))
    return hashed.hexdigest()
