"""Samples: the calls of each op that the tests, the golden digests, `probe`, `catalog --measure` and `bench` make.

A family's `samples.py` has `SAMPLES`, which lists each op's samples under its name in the catalog. A sample is a use,
a name, and a builder with its arguments. A builder takes a `Draw` and returns a `Call`. A name may begin with the
mechanism that must serve the call, as in "segment: rows". `BATCHES` and `HARDWARE` list those of the higher
levels in the same way. Using an op or the mode imports none of this.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from operator import methodcaller
from typing import Any, Concatenate, ParamSpec

from samebits.catalog import lookup
from samebits.ops._core.calls import Call
from samebits.ops._core.draws import Draw

P = ParamSpec("P")


@dataclass(frozen=True)
class Sample:
    use: "Use"
    name: str
    mechanism: str
    builder: Callable[..., Call]
    args: tuple[Any, ...]
    options: dict[str, Any]
    op: str = ""
    across: str = "runs"

    def __call__(self, draw: Draw) -> Call:
        return self.builder(draw, *self.args, **self.options)


class Use:
    """What a sample is for. It also serves the uses that it is made from."""

    def __init__(self, *also: "Use") -> None:
        self.serves = {self, *also}

    def __call__(
        self, name: str, builder: Callable[Concatenate[Draw, P], Call], /, *args: P.args, **options: P.kwargs
    ) -> Sample:
        mechanism, _, name = name.rpartition(": ")
        return Sample(self, name, mechanism, builder, args, options)


# Tested against float64, the golden digests and the reference. Its name seeds its inputs, and must not change.
small = Use()
# A small sample that is also compiled for GPUs other than Hopper.
typical = Use(small)
# Has sizes from `upto` and `about`. Tests count the kernels that it compiles, and repeat it on odd shapes.
any_shape = Use()
# Many threads meet in one place. `probe` and `catalog --measure` run all of an op's at once.
probed = Use()
# Large enough that PyTorch's kernel varies on a busy GPU. Tests check that it does, and that ours does not.
full_size = Use()
racing = Use(probed, full_size)
# Its call has `rows` or `padded`. Tests check that no row depends on its batch, its padding, strides or threads.
by_row = Use()
# A row of `bench`. Its area and target are in the op's catalog entry.
timed = Use()


def upto(most: int, least: int = 1) -> Any:
    """A length that changes from step to step: a batch, tokens, edges or pixels."""
    return methodcaller("length", most, least)


def about(usual: int, multiple: int = 1) -> Any:
    """A width, which belongs to the model."""
    return methodcaller("width", usual, multiple)


@cache
def samples(use: Use, across: str = "runs") -> tuple[Sample, ...]:
    """Those of every family's ops of one level, in the catalog's order."""
    table = "SAMPLES" if across == "runs" else across.upper()
    return tuple(
        replace(sample, op=op, across=across)
        for op, row in lookup.rows(across).items()
        for sample in getattr(import_module(f"samebits.ops.{row['family']}.samples"), table)[op]
        if use in sample.use.serves
    )
