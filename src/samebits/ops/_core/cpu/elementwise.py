"""Builds a loop for each formula, and launches the kernel that feeds it."""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu import launch
from samebits.ops._core.cpu.elementary import in_c
from samebits.ops._core.elementary.terms import Formula, trace
from samebits.ops._core.reference import elementwise as reference
from samebits.ops._core.reference.elementwise import MOST_DIMS, Operand, Walk
from samebits.ops._core.sizes import blocks, float_bits
from samebits.runtime import building
from samebits.runtime.building import BuildError
from samebits.runtime.plans import recording
from samebits.runtime.plans.tensors import Dense

_SOURCE = Path(__file__).with_suffix(".c")
_BLOCK = 16384
# As in elementwise.c.
_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_TYPES = {dtype: at for at, dtype in enumerate((*_FLOATS, *_INTEGERS), 1)} | {torch.bool: len(_FLOATS) + 1}
_NUMBER = 0, 2, *[0] * MOST_DIMS


@cache
def _kernel(wide: bool) -> launch.Variant:
    return launch.load(launch.build_of(_SOURCE, {"WIDE": str(int(wide))}, ""))


@cache
def _built(formula: Formula, wide: bool) -> tuple[launch.Variant, int] | str:
    """The kernel and the address of the formula's loop, or why they can't be built."""
    _, inputs, results = trace(formula, wide)
    given = ", ".join(f"IN({len(results) + at})" for at in range(inputs))
    several = f"vector_formula({given}, {', '.join(f'results + {at}' for at in range(len(results)))})"
    call = f"results[0] = vector_formula({given})" if len(results) == 1 else several
    macros = {"WIDE": int(wide), "FORMULA": call, "RESULTS": len(results), "OPERANDS": len(results) + inputs}
    build = launch.build_of(_SOURCE, {name: str(x) for name, x in macros.items()}, in_c(formula, wide, "formula"))
    try:
        return _kernel(wide), ctypes.cast(building.load(build).samebits_loop, ctypes.c_void_p).value or 0
    except BuildError as error:
        return str(error)


@cpu_kernel_for(reference.run)
def run(formula: Formula, wide: bool, outputs: list[Tensor], inputs: list[Operand], walk: Walk) -> None:
    if isinstance(built := _built(formula, wide), str):
        raise BuildError(built)
    (kernel, loop), dry, programs = built, type(outputs[0]) is Dense, blocks(walk.elements, _BLOCK)
    missing, strides, packed = MOST_DIMS - len(walk.sizes), iter(walk.strides), walk.packed()
    words: list[Any] = [len(outputs), len(outputs) + len(inputs), loop, _BLOCK, walk.elements, *walk.sizes]
    words += [1] * missing
    for x in (*outputs, *inputs):
        if isinstance(x, float):
            words += float_bits(x), *_NUMBER
        else:
            own = next(strides)
            layout = 1 if own == packed else 0 if any(own) else 2
            words += x if dry else x.data_ptr(), _TYPES[x.dtype], layout, *own, *[0] * missing
    if dry:
        recording.current().launch([kernel.address], programs, words, [loop, *walk.sizes])
        return
    recording.note_launch([kernel.address], programs, [loop, *walk.sizes])
    kernel.call(programs, torch.get_num_threads(), struct.pack(f"{len(words)}q", *words))
