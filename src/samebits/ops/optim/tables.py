"""Tells one launch where many tensors lie."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.sizes import blocks
from samebits.ops.optim.reference.update import MOST_STATES, Row

# A row's first program, its number of elements, and the address of each of its tensors or 0.
WIDTH = 4 + MOST_STATES
_T = TypeVar("_T")


def table_of(rows: list[Row], chunk: int) -> tuple[Tensor, int]:
    """On the rows' device, and the number of programs if each takes a chunk of one row."""
    words: list[int] = []
    programs, absent = 0, [0] * (WIDTH - 2 - len(rows[0]))
    for row in rows:
        words += programs, (count := row[0].numel()), *map(Tensor.data_ptr, row), *absent
        programs += blocks(count, chunk)
    device = rows[0][0].device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A graph would read the host's memory again at each replay. These numbers travel as a kernel's arguments.
        table = torch.zeros(len(words), dtype=torch.int64, device=device)
        native(torch._foreach_add_, table.split(1), words)
        return table, programs
    return sent(torch.tensor(words, dtype=torch.int64, device="cpu"), device), programs


def sent(x: Tensor, device: torch.device) -> Tensor:
    """From the host without waiting for the GPU."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def padded(values: Sequence[_T], length: int) -> list[_T | None]:
    return [*values, *[None] * (length - len(values))]
