"""The local sum on a CPU in one pass, where the system has a C compiler. The bits are those of the reference.

A build takes under half a second, so each process makes its own: there is no cache to go stale or to meet another CPU.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from samebits.mode.rng import streams
from samebits.ops._core.reference import columns
from samebits.ops._core.reference.exact import FORMATS

# A sum of fewer elements is not worth a build.
WORTH_BUILDING = 1 << 16
_SOURCE = os.path.join(os.path.dirname(__file__), "column_sum.c")
_FLAGS = "-O3", "-fno-fast-math", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC"

# None where the build failed.
built: dict[torch.dtype, Callable[..., int] | None] = {}


def column_sum(out: Tensor, rows: Tensor, divisor: int, first: Tensor | None = None) -> None:
    """As `reference.column_sum`, for CPU tensors. `first` may be `out`, and stands for row 0, which is then scratch."""
    terms, width = rows.shape
    head = rows[0] if first is None else first
    # PyTorch's own addition is quicker at a pair of any other dtype.
    suits = terms > 2 or (terms == 2 and rows.dtype == torch.float32)
    suits &= rows.stride(1) == out.stride(0) == head.stride(0) == 1 and rows.stride(0) >= width
    if suits and rows.dtype not in built and rows.numel() >= WORTH_BUILDING:
        built[rows.dtype] = build(rows.dtype)
    kernel = built.get(rows.dtype) if suits else None
    if kernel is None:
        if first is not None:
            rows[0].copy_(first)
        columns.column_sum(out, rows, divisor)
        return
    assert (out.dtype, out.shape) == (head.dtype, head.shape) == (rows.dtype, (width,))
    wide = rows.dtype == torch.float64
    bound = columns.grid_room(terms, divisor) if wide else columns.exact_spread(rows.dtype, terms)
    doubtful = np.empty(width, np.int64)
    addresses = out.data_ptr(), doubtful.ctypes.data, head.data_ptr(), rows.data_ptr()
    found = kernel(*addresses, rows.stride(0), terms, width, divisor, bound)
    if found:
        columns.settle(out, rows, torch.from_numpy(doubtful[:found]), divisor)


def build(dtype: torch.dtype) -> Callable[..., int] | None:
    form = f"-DBITS={dtype.itemsize * 8}", f"-DFRACTION={FORMATS[dtype].fraction}"
    # Not every compiler knows the first flag.
    for tuning in (["-march=native"], []):
        try:
            # The compiler's process must not use up a seed that the launcher would give to one of the script's.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, streams.using(0):
                library = os.path.join(folder, "column_sum.so")
                command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *tuning, *form, _SOURCE, "-o", library]
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=20)
                kernel = ctypes.CDLL(library).column_sum
        except subprocess.CalledProcessError:
            continue
        except (OSError, ValueError, AttributeError, subprocess.TimeoutExpired):
            break
        kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 5, ctypes.c_int64
        return kernel
    return None
