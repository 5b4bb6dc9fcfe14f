"""Where a group's asynchronous reductions run: on a thread for CPU tensors, and on a stream for a GPU's."""

import _thread
import atexit
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from samebits.distributed.layout import Group
from samebits.distributed.pipeline import Pipeline
from samebits.distributed.work import Work

Job = Callable[[], None]


class Worker:
    """Runs one group's jobs one at a time, in the order they were given."""

    def __init__(self) -> None:
        self.pipeline: Pipeline | None = None
        # Why the group can't be used any more.
        self.failure: str | None = None
        self._steps: SimpleQueue[Job | None] = SimpleQueue()
        self._running = threading.Lock()
        self._thread: int | None = None
        self._stopped = threading.Event()

    def run(self, job: Job) -> None:
        self.drain()
        with self._running:
            job()

    def submit(self, job: Job, work: Work) -> None:
        jobs = [job]

        def step() -> None:
            try:
                with self._running:
                    # Once the work is complete, this thread holds nothing that keeps the group alive.
                    jobs.pop()()
            except Exception as error:
                work.complete(error)
            else:
                work.complete()

        # A future's callback runs on our thread, and may wait for a reduction of its own.
        if self._thread == threading.get_ident() or self._stopped.is_set():
            step()
            return
        if self._thread is None:
            _started.add(self)
            # The launcher and the recorder hook `threading`, to treat each thread as one of the script's.
            self._thread = _thread.start_new_thread(self._loop, ())
        self._steps.put(step)

    def drain(self) -> None:
        if self._thread not in (None, threading.get_ident()) and not self._stopped.is_set():
            reached = threading.Event()
            self._steps.put(reached.set)
            reached.wait()

    def stop(self, wait: bool = False) -> None:
        self._steps.put(None)
        if wait:
            self._stopped.wait()

    def _loop(self) -> None:
        while step := self._steps.get():
            step()
            del step
        _started.discard(self)
        self._stopped.set()


_started: set[Worker] = set()
_workers: weakref.WeakKeyDictionary[Group, Worker] = weakref.WeakKeyDictionary()
_streams: weakref.WeakKeyDictionary[Group, dict[torch.device, Any]] = weakref.WeakKeyDictionary()


def worker_of(group: Group) -> Worker:
    if group not in _workers:
        worker = _workers[group] = Worker()
        weakref.finalize(group, worker.stop).atexit = False
    return _workers[group]


@atexit.register
def _stop_all() -> None:
    """Python aborts if it shuts down around a thread that is inside torch."""
    for worker in tuple(_started):
        worker.stop(wait=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)


def drain(group: Group) -> None:
    if group in _workers:
        _workers[group].drain()


def on_side_stream(job: Job, work: Work, group: Group, tensors: list[Tensor]) -> None:
    """Queue a job behind what the current stream holds now, and beside what it gets later."""
    device, streams = tensors[0].device, _streams.setdefault(group, {})
    if device not in streams:
        # The other ranks wait for this one's sum, so it goes ahead of backward's kernels.
        streams[device] = torch.cuda.Stream(device, priority=-1)
    side = streams[device]
    side.wait_stream(torch.cuda.current_stream(device))
    for tensor in tensors:
        # The caller may drop a tensor before the job has run. Scratch is made and dropped on the side stream.
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        job()
        work.complete()
