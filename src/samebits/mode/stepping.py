"""Runs a generator or a coroutine in the mode, and its caller outside it. Each step swaps their flags and seeds."""

import asyncio
import copy
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

from samebits._patching import Patcher
from samebits.mode import alerts, stack
from samebits.mode.rng import streams
from samebits.mode.settings import Settings
from samebits.runtime.flags import uncompiled

# Where a generator is run as a context manager or a fixture, so that its `yield` stands for the code under it.
_AROUND_OTHER_CODE = ("contextlib", "_pytest.fixtures")
# Decorators such as `torch.no_grad()` only pass each step on.
_PASSING_ON = (__name__, "torch.utils._contextlib")
_patch = Patcher("mode", "keep a decorated coroutine's tasks under its mode")


class _Local(threading.local):
    # Those whose code is running, the outermost first.
    calls: tuple["_Call", ...] = ()


_local = _Local()


class _Call:
    """One call of a decorated function, from its first step to its last."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scope: stack.Scope | None = None
        self._resume: Callable[[], None] | None = None
        self._streams: dict[str, Any] | None = None
        self._ended = False
        # Jobs on other threads that it has started. They need the mode, which is global, to stay in force.
        self.jobs: set[asyncio.Future[Any]] = set()

    @contextmanager
    def step(self) -> Iterator[None]:
        # As Python shuts down it closes the generators that are left, when modules may be gone.
        if self._ended or self in _local.calls or sys.is_finalizing():
            yield
            return
        with ExitStack() as undo:
            if streams.process is not None:
                self._own_streams(undo)
            self._come_in()
            undo.callback(self._go_out)
            undo.callback(setattr, _local, "calls", _local.calls)
            _local.calls += (self,)
            yield

    def _own_streams(self, undo: ExitStack) -> None:
        """For the generators that it makes with no seed under `samebits run`."""
        own = self._streams or copy.deepcopy(vars(streams.current()))
        undo.enter_context(streams.using(0))
        self._streams = vars(streams.current())
        self._streams.update(own)

    @uncompiled
    def _come_in(self) -> None:
        if self._scope is None:
            self._scope = stack.enter(self._settings)
        elif self._resume is not None:
            self._resume()
            self._resume = None

    @uncompiled
    def _go_out(self) -> None:
        assert self._scope is not None
        self.jobs = {job for job in self.jobs if not job.done()}
        if self._ended:
            stack.leave(self._scope)
        elif not self.jobs:
            stack.flush()
            self._resume = stack.suspend(self._scope)

    def __enter__(self) -> "_Call":
        return self

    def __exit__(self, *_: object) -> None:
        if self._scope is not None:
            with self.step():
                self._ended = True


class _Around(_Call):
    """A call whose mode stays in force between its steps, as that of a `with` block would."""

    @contextmanager
    def step(self) -> Iterator[None]:
        self._come_in()
        yield

    def __exit__(self, *_: object) -> None:
        if self._scope is not None and not sys.is_finalizing():
            self._ended = True
            self._go_out()


def _generator_call(settings: Settings) -> _Call:
    """Of the kind that suits whoever has asked for the first step."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return (_Around if frame.f_globals.get("__name__") in _AROUND_OTHER_CODE else _Call)(settings)


class _Steps(Coroutine[Any, Any, Any]):
    """Passes each step on to a generator or a coroutine, within a call's mode."""

    def __init__(self, call: _Call, inner: Any) -> None:
        self._call, self._inner = call, inner

    def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        with self._call.step():
            try:
                return method(*args)
            except Exception as error:
                alerts.add_remedy(error)
                raise

    def send(self, value: Any = None) -> Any:
        return self._step(self._inner.send, value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        return self._step(self._inner.throw, *error)

    def close(self) -> None:
        self._step(self._inner.close)

    def __await__(self) -> Any:
        return self

    __iter__, __next__ = __await__, send

    def __getattr__(self, name: str) -> Any:
        # Event loops look at a task's `cr_frame` and its kin.
        return getattr(self._inner, name)


def _awaited(call: _Call, inner: Any) -> _Steps:
    if (loop := asyncio._get_running_loop()) is not None:
        kind: type = type(loop)
        _follow_work_on(kind)
    return _Steps(call, inner)


@cache
def _follow_work_on(kind: type) -> None:
    """The tasks and the jobs for threads that a coroutine starts are part of its call."""
    _patch.wrap(kind, "create_task", _create_task)
    _patch.wrap(kind, "run_in_executor", _run_in_executor)


def _create_task(original: Callable[..., Any], loop: Any, /, coro: Any, **options: Any) -> Any:
    for call in reversed(_local.calls) if asyncio.iscoroutine(coro) else ():
        coro = _Steps(call, coro)
    return original(loop, coro, **options)


def _run_in_executor(original: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    job = original(loop, *args, **kwargs)
    for call in _local.calls:
        call.jobs.add(job)
    return job


def decorate(function: Callable[..., Any], settings: Settings) -> Callable[..., Any] | None:
    """None for a function that runs in one step."""

    def generate(*args: Any, **kwargs: Any) -> Any:
        with _generator_call(settings) as call:
            return (yield from _Steps(call, function(*args, **kwargs)))

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with _Call(settings) as call:
            return await _awaited(call, function(*args, **kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _generator_call(settings) as call:
            inner = function(*args, **kwargs)
            step = _first_step(inner)
            while True:
                try:
                    item = await _awaited(call, step)
                except StopAsyncIteration:
                    return
                try:
                    sent = yield item
                except GeneratorExit:
                    await _awaited(call, inner.aclose())
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                else:
                    step = inner.asend(sent)

    kinds = {
        inspect.isgeneratorfunction: generate,
        inspect.iscoroutinefunction: wait,
        inspect.isasyncgenfunction: stream,
    }
    return next((wraps(function)(wrapper) for is_kind, wrapper in kinds.items() if is_kind(function)), None)


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """We close this generator. The event loop would do so too as it shuts down, outside the mode."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
