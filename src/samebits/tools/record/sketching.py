"""Which tensors get a sketch, and how much of it a trace may hold. On a GPU they are read back with the digests."""

import ctypes
import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.formats.trace.measures import Sketch, folded
from samebits.ops._core import backend
from samebits.ops._core.sizes import blocks
from samebits.ops.digest.cpu.sketch import sketch
from samebits.ops.digest.reference.sketch import BUCKETS, TILE, Sums
from samebits.runtime.dispatch import current_stream
from samebits.runtime.watching import address_of
from samebits.values.bits import packed

_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))
# After the first steps, a larger tensor is sketched from a sample of this many tiles.
_SAMPLE = 64
_ROWS = 16384


class Role(Enum):
    """Each has the fewest elements that get a sketch, the fewest distinct values, and the most sums.

    A result may be a batch under another name. So it must have many distinct values for each number that is kept,
    which leaves out masks, one-hot labels and mostly empty tensors.
    """

    RESULT = 64, 20, 8
    UPDATE = 64, 20, 4
    GRADIENT = 8, 5, 8
    WEIGHT = 8, 0, 8
    LOSS = 1, 0, 1

    def __init__(self, elements: int, distinct: int, sums: int) -> None:
        self.elements, self.distinct, self.sums = elements, distinct, sums


class _Page:
    """Rows that the kernels of one stream fill."""

    def __init__(self, device: torch.device) -> None:
        from samebits.ops.digest.kernels.sketch import MOST_PROGRAMS, WIDTH, sketch_into

        self._stream, self._launch = torch.cuda.current_stream(device), sketch_into
        self._rows = torch.empty(_ROWS + MOST_PROGRAMS, WIDTH, dtype=torch.float64, device=device)
        self._starts: list[int] = []
        self.used = 0
        self.sums: list[Sums] = []

    def add(self, tensor: Tensor, stride: int) -> int:
        self._starts.append(self.used)
        self.used += self._launch(self._rows, self.used, tensor, stride)
        return len(self._starts) - 1

    def send(self) -> Callable[[], None]:
        """Start the copy to the host, and return a function that waits for it."""
        with torch.cuda.stream(self._stream):
            host = self._rows[: self.used].to("cpu", non_blocking=True)
            copied = self._stream.record_event()
        size = host.nbytes

        def wait() -> None:
            copied.synchronize()
            self.sums = totals(ctypes.string_at(address_of(host), size), self._starts)

        return wait


def totals(rows: bytes, starts: list[int]) -> list[Sums]:
    """Add up each tensor's rows. It runs no op of torch's, which the recorder or the mode would see."""
    import numpy as np

    table = np.frombuffer(rows).reshape(-1, BUCKETS + 2)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(table[:, :-1], starts).tolist()
    seen = np.bitwise_or.reduceat(table[:, -1].astype(np.int64), starts).tolist()
    return [Sums(row[:-1], row[-1], bits) for row, bits in zip(sums, seen, strict=True)]


class Pending(NamedTuple):
    # The sums, or the slot where a GPU will leave them.
    source: Sums | tuple[_Page, int]
    role: Role
    elements: int
    sampled: bool
    wide: bool

    def kept(self) -> Sketch | None:
        source, role = self.source, self.role
        buckets, squares, seen = source if isinstance(source, Sums) else source[0].sums[source[1]]
        distinct = seen.bit_count()
        if not math.isfinite(squares) and role is not Role.LOSS:
            return Sketch(math.inf, [math.inf], self.sampled)
        if distinct < role.distinct:
            return None
        varied = 32 if role is Role.WEIGHT else distinct
        most = 8 if self.elements >= 256 and varied >= 30 else 2 if self.elements >= 64 and varied >= 20 else 1
        sums = folded(buckets, min(most, role.sums, 4 if self.wide else 8))
        return Sketch(math.sqrt(squares), sums, self.sampled, self.wide)


class Sketcher:
    """For one thread at a time."""

    def __init__(self) -> None:
        # Whether to read every element of large tensors.
        self.whole = True
        self._open: dict[tuple[int, int], _Page] = {}
        self._unsent: list[_Page] = []

    def of(self, tensor: Tensor, role: Role) -> Pending | None:
        """Of a dense tensor's elements in row-major order."""
        count = tensor.numel()
        if count < role.elements or tensor.dtype not in _DTYPES or not address_of(tensor):
            return None
        stride = 1 if self.whole else blocks(count, _SAMPLE * TILE) | 1
        if not tensor.is_contiguous() or tensor.is_neg():
            # A copy would cost far more than the sample.
            if stride > 1 and role is Role.RESULT:
                return None
            tensor = packed(tensor)
        source: Sums | tuple[_Page, int]
        if tensor.is_cuda and (page := self._page(tensor)) is not None:
            source = page, page.add(tensor, stride)
        else:
            source = sketch(tensor if tensor.is_cpu else tensor.detach().cpu(), stride)
        return Pending(source, role, count, stride > 1, tensor.dtype is torch.float64)

    def _page(self, tensor: Tensor) -> _Page | None:
        device = tensor.get_device()
        key = device, current_stream(device)
        page = self._open.get(key)
        if page is None or page.used >= _ROWS:
            if not backend.has_kernels(tensor):
                return None
            page = self._open[key] = _Page(tensor.device)
            self._unsent.append(page)
        return page

    def send(self) -> list[Callable[[], None]]:
        """Once each of the returned functions has been called, all sketches so far can be `kept`."""
        pages, self._unsent, self._open = self._unsent, [], {}
        return [page.send() for page in pages]
