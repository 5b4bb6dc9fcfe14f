"""Which cuDNN, GPU and packages there are, read without starting CUDA; and a switch for cuDNN."""

import importlib.metadata
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def cudnn_version() -> int | None:
    """As `torch.backends.cudnn.version()`, which starts CUDA to check the GPUs."""
    cudnn = getattr(torch._C, "_cudnn", None)
    return None if cudnn is None else int(cudnn.getVersionInt())


def release(package: str) -> tuple[int, ...] | None:
    """The numbers of an installed package's version, without importing it."""
    try:
        return numbers(importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return None


def numbers(version: str) -> tuple[int, ...] | None:
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else None


def physical_gpu_index() -> int | None:
    """The driver's number for the first visible GPU."""
    try:
        return int(torch.cuda._get_nvml_device_index(0))
    except (RuntimeError, AttributeError):
        return None


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike `cudnn.flags`, this touches no other switch."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)
