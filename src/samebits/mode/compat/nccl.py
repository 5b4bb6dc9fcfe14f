"""Refuses a process group in which NCCL would add in an order that is not fixed."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist

from samebits._patching import Patcher
from samebits.mode import environment
from samebits.mode.compat import patches
from samebits.runtime import level

_MODULE = "torch.distributed.distributed_c10d"
_NEEDS = {_MODULE: "_new_process_group_helper BackendConfig"}


@cache
def install() -> None:
    if dist.is_available():
        consequence = "an NCCL_ALGO that keeps runs from repeating may go unnoticed"
        patches.patch_or_warn("refuse an unordered NCCL algorithm", _MODULE, _NEEDS, _watch_groups, consequence)


def _watch_groups(patch: Patcher, c10d: Any) -> None:
    patch.wrap(c10d, "_new_process_group_helper", _make)


def _make(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`init_process_group` and `new_group` both end here, before they have made anything."""
    if level.current:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        # With no backend named, PyTorch takes NCCL if there is a GPU.
        if environment.nccl_adds_up(str(dist.BackendConfig(given["backend"])), given["group_size"]):
            environment.require_ordered_nccl(f"a sum over {given['group_size']} ranks")
    return original(*args, **kwargs)
