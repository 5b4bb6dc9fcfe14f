"""Digests of tensors' bytes. On a GPU they gather in pages of slots, which are read back together."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.formats.trace.measures import NOTHING, Measure
from samebits.ops._core import backend
from samebits.ops.digest.reference.digest import MASK, digest_at
from samebits.runtime.dispatch import current_stream
from samebits.runtime.watching import address_of, as_list
from samebits.tools.record.sketching import Pending
from samebits.values.bits import packed

_SLOTS = 8192


@cache
def _keys(device: torch.device) -> Tensor:
    from samebits.ops.digest.kernels.digest import key_table

    return key_table(device)


class Page:
    """Slots that the kernels of one stream add to."""

    def __init__(self, device: torch.device) -> None:
        from samebits.ops.digest.kernels.digest import ALIGNMENT, adder

        self.stream = torch.cuda.current_stream(device)
        self.slots = torch.zeros(_SLOTS, dtype=torch.int64, device=device)
        self.add, self.alignment = adder(self.slots, _keys(device)), ALIGNMENT
        self.used = 0
        self.values: list[int] = []

    def send(self) -> Callable[[], None]:
        """Start the copy to the host, and return a function that waits for it."""
        with torch.cuda.stream(self.stream):
            host = self.slots[: self.used].to("cpu", non_blocking=True)
            copied = self.stream.record_event()

        def wait() -> None:
            copied.synchronize()
            self.values = [value & MASK for value in as_list(host)]

        return wait


# A digest, or the slot where a GPU will leave it.
Digest = int | tuple[Page, int]


class Placed(NamedTuple):
    """A digest, with what becomes its `Measure`."""

    digest: Digest
    storage: int
    view: int
    sketch: Pending | None = None


class Hasher:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int], Page] = {}
        self._unsent: list[Page] = []

    def values(self, tensor: Tensor) -> Digest:
        """The digest of a dense tensor's elements in row-major order."""
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = packed(tensor)
        return self.memory(tensor, tensor.nbytes)

    def memory(self, tensor: Tensor, size: int) -> Digest:
        """The digest of the `size` bytes that start at a tensor's first element."""
        address = address_of(tensor)
        if not (address and size):
            return 0
        if tensor.is_cpu:
            return digest_at(address, size)
        page = self._page(tensor) if tensor.is_cuda else None
        if page is None or address % page.alignment:
            span = tensor.detach().as_strided((size // tensor.element_size(),), (1,))
            return self.memory(span.cpu() if page is None else span.clone(), size)
        page.add(address, size, page.used)
        page.used += 1
        return page, page.used - 1

    def _page(self, tensor: Tensor) -> Page | None:
        device = tensor.get_device()
        key = device, current_stream(device)
        page = self._open.get(key)
        if page is None or page.used == _SLOTS:
            if not backend.has_kernels(tensor):
                return None
            page = self._open[key] = Page(tensor.device)
            self._unsent.append(page)
        return page

    def send(self) -> list[Callable[[], None]]:
        """Once each of the returned functions has been called, all digests so far can be `resolved`."""
        pages, self._unsent, self._open = self._unsent, [], {}
        return [page.send() for page in pages]

    def wait(self) -> None:
        for wait in self.send():
            wait()


def resolved(digests: Iterable[Digest | Placed]) -> list[int]:
    bare = (digest.digest if isinstance(digest, Placed) else digest for digest in digests)
    return [digest if isinstance(digest, int) else digest[0].values[digest[1]] for digest in bare]


def measures_of(digests: Iterable[Digest | Placed]) -> list[Measure]:
    return [
        Measure(x.storage, x.view, x.sketch and x.sketch.kept()) if isinstance(x, Placed) else NOTHING for x in digests
    ]
