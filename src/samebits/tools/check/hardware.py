"""`--vary hardware`: the parts of a machine that can be made to act as another's, and whom to blame for each."""

import os
from typing import Any, NamedTuple

import numpy as np

from samebits.formats.trace.model import ENTRY
from samebits.formats.variables import THREAD_VARIABLES
from samebits.tools.diff import environments
from samebits.tools.diff.explain import suspects_of
from samebits.tools.diff.suspect import Kind, Suspect
from samebits.tools.diff.traces import Comparison

REMEDY = "samebits run --across hardware"


class Part(NamedTuple):
    # Completes "a run with".
    change: str
    variables: dict[str, str]
    # What computes otherwise with them, if that isn't torch.
    outside: str | None = None
    hides_gpu: bool = False


def parts(machine: dict[str, Any]) -> list[Part]:
    """Each has a run of its own, which tells who computed a value that differs."""
    threads = "2" if machine.get("threads") == 1 else "1"
    torch = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    # Or MKL lowers the count to that of the cores.
    torch |= dict.fromkeys(THREAD_VARIABLES, threads) | {"MKL_DYNAMIC": "FALSE"}
    config: Any = np.show_config(mode="dicts")
    extensions = config.get("SIMD Extensions", {}).get("found", [])
    # NumPy refuses to start if it is given both lists.
    numpy = {"NPY_DISABLE_CPU_FEATURES": " ".join(extensions), "NPY_ENABLE_CPU_FEATURES": ""}
    numpy |= {"OPENBLAS_CORETYPE": "Nehalem", "OPENBLAS_NUM_THREADS": threads}
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4,-AVX"]))
    found = [
        Part("other threads and instructions in torch", torch),
        Part("other threads and instructions in NumPy", numpy, "NumPy or its BLAS"),
        Part("other instructions in glibc", {"GLIBC_TUNABLES": tunables}, "the C library's math (`math`, `**`, NumPy)"),
    ]
    without_gpu = Part("the CPU in place of the GPU", {"CUDA_VISIBLE_DEVICES": ""}, hides_gpu=True)
    return [*found, without_gpu] if machine.get("device_name") else found


def suspect(part: Part, found: Comparison) -> Suspect:
    difference, traced = found.known_difference, suspects_of(found)
    form, changes = difference.form, difference.changes
    at_level = environments.of_trace(found.a, difference.step, difference.a.rank).get("across") == "hardware"
    in_op = form.kind == "op" and form.name != ENTRY and changes is not None and not changes.inputs
    arrival = next((each.site for each in traced if each.kind == Kind.DATA), form.site)
    if part.outside and not in_op:
        summary = f"got values from {part.outside}, which computes them otherwise on another CPU"
        return Suspect(Kind.OUTSIDE_TORCH, arrival, summary)
    if not at_level:
        did = f"ran {form.name}, which gives other bits" if in_op else "got other values"
        return Suspect(Kind.HARDWARE, form.site, f"{did} with {part.change}")
    # An op that escaped the level, or the script's own branch on the machine.
    if traced and traced[0].kind != Kind.DATA:
        return traced[0]
    return Suspect(Kind.OUTSIDE_TORCH, arrival, f"got values from outside torch that change with {part.change}")
