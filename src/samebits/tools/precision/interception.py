"""Hands each product to the running audit, from inside the dispatcher: a dispatch mode would change some results."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samebits.runtime import dispatch, generators, graphs, level
from samebits.runtime.level import Level
from samebits.tools.precision import emulation, origins
from samebits.tools.precision.auditor import Auditor
from samebits.tools.precision.calls import COMPOSITES, KERNELS, Op, changed_factors
from samebits.tools.precision.measuring import thread

_SINGLE = (torch.float32, torch.complex64)

auditor: Auditor | None = None


@functools.cache
def install() -> None:
    origins.watch_switches()
    for device in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
        for name, op in KERNELS.items():
            dispatch.override(name, device, functools.partial(_kernel, op), "audit")
        for name, op in COMPOSITES.items():
            # The second key serves inference mode. It would change what the first falls back to, so it comes later.
            for key in (f"Autograd{device}", device):
                dispatch.override(name, key, functools.partial(_kernel, op), "audit")


def _kernel(op: Op, native: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        running = auditor
        if running is None or thread.inside:
            if thread.rounding and op.factors:
                args = changed_factors(op, args, emulation.rounded)
            return native(keys, *args, **options)
        first = args[op.factors[0] if op.factors else 0]
        # Tracing and vmap pass tensors with no values of their own.
        plain = type(first) in (Tensor, nn.Parameter) and not first.is_nested and not graphs.under_transform(first)
        # Autocast reaches a recurrent layer only further in. Across batches, the layer is made of plain products.
        further_in = op.kind == "rnn" and (torch.is_autocast_enabled(first.device.type) or level.current > Level.RUNS)
        if not plain or further_in:
            return native(keys, *args, **options)
        if first.dtype not in _SINGLE or not first.numel() or generators.capturing():
            if first.dtype in (torch.float16, torch.bfloat16):
                running.half_calls += 1
            return native(keys, *args, **options)

        def run() -> Any:
            with running.lock if first.is_cuda else nullcontext():
                return native(keys, *args, **options)

        thread.inside = True
        try:
            return running.watch(op, run, args, options)
        finally:
            thread.inside = False

    return kernel
