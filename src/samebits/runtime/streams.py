"""Spreads one op's launches over several CUDA streams."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from samebits.runtime import dispatch


@functools.lru_cache(64)
def _streams(device: torch.device, current: int, count: int) -> list[torch.cuda.Stream]:
    """Drawn for each caller's stream, from PyTorch's pool. One that other work shares costs overlap, and no bits."""
    return [torch.cuda.current_stream(device), *(torch.cuda.Stream(device) for _ in range(count - 1))]


@contextmanager
def forked(device: torch.device, count: int) -> Iterator[Callable[[int], None]]:
    """Yields what switches to a stream by number. All follow the work so far, and precede what comes after the block.

    So tensors made before the block are safe on any of them. One made inside must stay on its stream.
    """
    if count == 1 or device.type != "cuda":
        yield lambda number: None
        return
    first, *others = every = _streams(device, dispatch.current_stream(device.index), count)
    for other in others:
        other.wait_stream(first)
    try:
        yield lambda number: torch.cuda.set_stream(every[number])
    finally:
        torch.cuda.set_stream(first)
        for other in others:
            first.wait_stream(other)
