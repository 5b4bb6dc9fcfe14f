"""What an asynchronous reduction returns, in place of the `Work` of one of PyTorch's backends.

C++ code reaches only `wait` and `get_future`, and only while the Python object lives.
"""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from samebits.distributed.call import ALL_REDUCE, REDUCE, REDUCE_SCATTER
from samebits.distributed.layout import Group
from samebits.tools.record import state

# The numbers of c10d's OpType and WorkResult.
_OP_TYPES = {ALL_REDUCE: 1, REDUCE: 3, REDUCE_SCATTER: 16}
_SUCCESS, _COMM_ERROR = 0, 2

_counts: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
# Those that `wait_tensor` would wait for, and that nobody has waited for yet.
_listed: set["Work"] = set()


class WaitTimeoutError(TimeoutError, RuntimeError):
    """PyTorch's own work raises a RuntimeError."""


class Work(dist.Work):
    def __init__(self, name: str, outputs: list[Tensor], group: Group) -> None:
        super().__init__()
        self._name, self._outputs, self._group = name, outputs, weakref.ref(group)
        self._number = _counts[group] = _counts.get(group, 0) + 1
        device = outputs[0].device
        # Given a device, a future makes the stream of whoever waits for it follow the stream that completed it.
        self._future: Future[list[Tensor]] = Future(devices=[device] if device.type == "cuda" else None)
        self._ended = threading.Event()
        self._error: Exception | None = None
        self._event: torch.cuda.Event | None = None

    def complete(self, error: Exception | None = None) -> None:
        if self._outputs[0].is_cuda:
            self._event = torch.cuda.current_stream(self._outputs[0].device).record_event()
        self._error = error
        self._ended.set()
        if error is None:
            self._future.set_result(self._outputs)
        else:
            self._future.set_exception(error)  # type: ignore[arg-type]

    def list_for_wait_tensor(self) -> None:
        """As PyTorch does, if the script has said that compiled code may await its collectives."""
        if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
            _listed.add(self)
            for output in self._outputs:
                torch._C._distributed_c10d._register_work(output, self)

    def _unlist(self) -> None:
        """Only `wait_tensor` takes work off PyTorch's list, and it waits for all that writes to the same storage."""
        _listed.discard(self)
        busy = {_storage(output) for other in tuple(_listed) for output in other._outputs}
        with state.unwatched():
            for output in self._outputs:
                if _storage(output) not in busy:
                    torch.ops._c10d_functional.wait_tensor(output)

    def wait(self, timeout: timedelta | float = timedelta(0)) -> bool:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = time.monotonic() + seconds
        self._ended.wait(seconds or None)
        # As with NCCL's work, only a timeout makes the host wait for the GPU.
        while seconds and not self.is_completed():
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(
                    f"The reduction has not ended after {timedelta(seconds=seconds)}, so the wait timed out. "
                    "Check that every rank has started it."
                )
            time.sleep(0.001)
        if self in _listed:
            self._unlist()
        self._future.wait()
        return True

    def synchronize(self) -> None:
        if self._ended.is_set() and self._error is None:
            self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._ended.is_set() and (self._event is None or self._event.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def get_future(self) -> Future[list[Tensor]]:
        if self._ended.is_set() and self._error is None:
            return self._future
        # To `wait_all` and C++ code, what `set_exception` stores is a value. An error in a callback is a real one.
        return self._future.then(lambda done: done.wait())

    def get_future_result(self) -> Future[int]:
        if self._event is not None:
            self._event.synchronize()
        return self._future.then(lambda _: _SUCCESS if self._error is None else _COMM_ERROR)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @property
    def timeout(self) -> timedelta:
        group: Any = self._group()
        if group is None:
            raise RuntimeError("This work has no timeout any more, since its process group was destroyed.")
        return group._get_backend(self._outputs[0].device).options._timeout  # type: ignore[no-any-return]

    def _get_op_type(self) -> int:
        return _OP_TYPES[self._name]

    def _get_sequence_number(self) -> int:
        """Among the group's exact reductions."""
        return self._number

    def boxed(self) -> torch.ScriptObject:
        box = super().boxed()
        # The box holds only our C++ half.
        weakref.finalize(box, lambda _: None, self).atexit = False
        return box


@contextmanager
def unlisted() -> Iterator[None]:
    """Keep collectives off `wait_tensor`'s list.

    Gloo's work for a GPU stays on it after a wait, and NCCL's synchronous calls leave an entry that has no work.
    """
    allowed = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()
    if allowed:
        torch._C._distributed_c10d._set_allow_inflight_collective_as_graph_input(False)
    try:
        yield
    finally:
        if allowed:
            torch._C._distributed_c10d._set_allow_inflight_collective_as_graph_input(True)


def _storage(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()
