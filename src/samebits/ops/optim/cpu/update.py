"""Launches the optimizers' kernel."""

from collections.abc import Sequence

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import float_bits
from samebits.ops.optim import formulas
from samebits.ops.optim.reference import update as reference
from samebits.ops.optim.reference.update import MOST_NUMBERS, MOST_RATES, MOST_STATES, Kind, Row
from samebits.ops.optim.tables import WIDTH, padded, table_of

_CHUNK = 16384
_update = CpuKernel(__file__, "update", ["KIND", "CHUNK", "WIDTH"], formulas=[formulas.adam, formulas.sgd])


@cpu_kernel_for(reference.update)
def update(kind: Kind, rows: list[Row], rates: Sequence[Tensor], numbers: Sequence[float], skip: Tensor | None) -> None:
    if skip is None or not skip:
        table, programs = table_of(rows, _CHUNK)
        tensors = *padded(rows[0], 2 + MOST_STATES), *padded(rates, MOST_RATES), table
        bits = [float_bits(x or 0) for x in padded(numbers, MOST_NUMBERS)]
        _update(programs, *tensors, len(rows), *bits, kind, _CHUNK, WIDTH)
