"""Real ranks on loopback, forked from one process that has imported torch."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "samebits.distributed",
    "samebits.tools.record.recording",
    "pytest",
]
DIED = "died"


class Pool:
    def __init__(self, size, backend="gloo", timeout=60):
        self._options, self.size, self._ranks = (backend, timeout), size, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in self._ranks:
            process.kill()
            process.join()
            pipe.close()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def _start(self):
        # The preloaded modules may look for a GPU, after which a fork can't use it.
        context = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, self._folder.name, *self._options))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def run(self, function, *args, size=None):
        """What `function(group, *args)` returns on each rank of a group. Small groups are of the last ranks."""
        if not self._ranks:
            self._start()
        members = [pipe for _, pipe in self._ranks[-(size or self.size) :]]
        for pipe in members:
            pipe.send_bytes(pickle.dumps((function, len(members), args)))
        results, deadline = {}, time.monotonic() + 240
        try:
            while waiting := [pipe for pipe in members if pipe not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"members {[members.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    try:
                        failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    except (EOFError, ConnectionError):
                        failure, results[pipe] = None, DIED
                    assert failure is None, f"member {members.index(pipe)} raised:\n{failure}"
        except BaseException:
            self.__exit__()
            raise
        return [results[pipe] for pipe in members]

    def check(self, function, *args, size=None):
        """For a function that makes its own assertions."""
        assert self.run(function, *args, size=size) == [None] * (size or self.size)


def _serve(pipe, rank, size, folder, backend, seconds):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    groups = {part: dist.new_group(list(range(size - part, size)), timeout) for part in range(1, size)}
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, members, args = pickle.loads(message)
            answer = pickle.dumps((None, function(groups.get(members, dist.group.WORLD), *args)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)
