"""Keeps other CUDA streams busy, so that the blocks of a kernel under test get scheduled in changing orders."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from samebits.errors import SamebitsError

_STREAMS = 3
_ELEMENTS = 1 << 25  # For each stream: 128 MiB.
_BURST = 8


@contextmanager
def busy_streams(device: torch.device | None = None) -> Iterator[None]:
    """While inside, a thread feeds other streams with kernels of uneven lengths. Not for use around graph capture."""
    if not torch.cuda.is_available():
        raise SamebitsError("keeping streams busy needs a CUDA GPU, and PyTorch sees none; leave busy=False")
    index = torch.cuda.current_device() if device is None or device.index is None else device.index
    started, stop = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1, thread_name_prefix="samebits-busy") as pool:
        feeder = pool.submit(_feed, index, started, stop)
        feeder.add_done_callback(lambda _: started.set())
        try:
            started.wait()
            if not feeder.done():
                yield
        finally:
            stop.set()
        feeder.result()  # If the feeder broke, the streams were idle and the caller must hear of it.


def _feed(device: int, started: threading.Event, stop: threading.Event) -> None:
    torch.cuda.set_device(device)
    lengths = random.Random(0)  # The global generators belong to the code under test.
    queues = []
    for _ in range(_STREAMS):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            queues.append((stream, torch.cuda.Event(), torch.ones(_ELEMENTS, device=device)))
    while not stop.is_set():
        for stream, drained, buffer in queues:
            drained.synchronize()  # Bounds the queue. The other streams have work meanwhile.
            with torch.cuda.stream(stream):
                for _ in range(_BURST):
                    buffer[: lengths.randrange(1, _ELEMENTS)].cos_()
                drained.record(stream)
        started.set()
    for _, drained, _ in queues:
        drained.synchronize()
