"""Steers the calls that would never reach an ATen kernel: compiled code, and the detours of `torch.nn.functional`.

Under PyTorch's flag, for GPU tensors, that module swaps resizing, replicate padding and 3-D max pooling for slow
decompositions, which may change the forward's bits. It fetches those through its own `importlib`, which it uses for
nothing else, so a replacement there reaches every caller, however the function was imported.
"""

import functools
import importlib
from typing import Any

import torch

from samebits._patching import Patcher
from samebits._patching.imports import after_import
from samebits.mode.compat import patches
from samebits.runtime import flags, inductor, level, recomputation, refusals
from samebits.runtime.decompositions import MODULE, NativeOps

# Compiled, the first two call our overrides, and unpooling becomes an index_put.
_REFUSED_WHEN_TRACED = (
    "median CUDA with indices output",
    "_histc_cuda with floating point input",
    "max_unpooling2d_forward_out",
    "max_unpooling3d_forward_out",
)
_patch = Patcher("mode", "keep ATen's ops where the deterministic flag would decompose them")


class _Importer:
    def import_module(self, name: str, package: str | None = None) -> Any:
        return NativeOps() if name == MODULE and level.current else importlib.import_module(name, package)

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib, name)


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until the mode is entered."""
    for_scans = patches.patch_compiler if inductor.splits_scans() else patches.patch
    for_scans("keep Inductor from splitting a scan", *inductor.SCANS, inductor.avoid_split_scans)
    patches.patch_compiler("key Inductor's caches by the level", *inductor.CACHES, inductor.separate_caches)
    patches.patch_compiler("refuse flex_attention's atomics", *inductor.FLEX, inductor.refuse_atomic_gradients)
    patches.patch_compiler("guard compiled code on the level", *inductor.GUARDS, inductor.guard_on_the_mode)
    inductor.forget_compiled_code()
    patches.need_to_compile(flags.INDUCTOR_NAMES)
    after_import(flags.INDUCTOR, flags.hand_to_inductor)
    patches.patch_or_warn(
        "recompute an activation checkpoint at its first run's level",
        "torch.utils.checkpoint",
        recomputation.NAMES,
        recomputation.keep_level,
        "an activation checkpoint may give wrong gradients if the mode begins or ends before its backward pass",
    )
    refusals.waive(_REFUSED_WHEN_TRACED)
    if vars(torch.nn.functional).get("importlib") is importlib:
        _patch.set(torch.nn.functional, "importlib", _Importer())
