"""Gives each task of a pool its own streams when it is submitted, since timing decides which worker will run it."""

import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from samebits._patching import Function, Patcher
from samebits.launcher import children, global_generators, initializers
from samebits.mode.rng import streams

_patch = Patcher("launcher", "give each of a pool's tasks its own random numbers")


class Task:
    def __init__(self, function: Function, key: int, workers: int) -> None:
        self.function, self.key, self.workers, self.pid = function, key, workers, os.getpid()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        in_worker_process = self.pid != os.getpid()
        seeds = initializers.seeds if in_worker_process else initializers.of_thread()
        key = streams.derive(self.key, seeds) if seeds else self.key
        # A lone worker takes its tasks in order, and keeps any seed that an initializer gave it.
        if in_worker_process and self.workers != 1:
            global_generators.reseed_all(streams.derive(key, "globals"))
        try:
            with streams.using(key, leads=in_worker_process):
                return self.function(*args, **kwargs)
        finally:
            if in_worker_process:
                for action in children.before_worker_ends:
                    action()


def install() -> None:
    _patch.wrap("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit)
    _patch.wrap("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit)
    _patch.wrap("multiprocessing.process", "BaseProcess.start", initializers.start)
    _patch.wrap("multiprocessing.pool", "Pool.apply_async", _apply_async)
    # Every map, starmap and imap makes its tasks here.
    _patch.wrap("multiprocessing.pool", "Pool._guarded_task_generation", _generate_tasks)
    _patch.wrap("joblib.parallel", "Parallel.__call__", _joblib_call)


def _submit(submit: Function, executor: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    key = streams.draw("task")
    # An executor starts workers as it needs them, which must not count among the caller's own threads and processes.
    with streams.using(streams.derive(key, "workers")):
        return submit(executor, Task(function, key, executor._max_workers), *args, **kwargs)


def _apply_async(apply_async: Function, pool: Any, /, func: Function, *args: Any, **kwargs: Any) -> Any:
    return apply_async(pool, Task(func, streams.draw("task"), pool._processes), *args, **kwargs)


def _generate_tasks(generate: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Iterator[tuple[Any, ...]]:
    # Drawn now: the pool runs the generator later, on a thread of its own.
    key, workers = streams.draw("task"), pool._processes
    return (
        (job, index, Task(function, streams.derive(key, index), workers), *rest)
        for job, index, function, *rest in generate(pool, *args, **kwargs)
    )


def _joblib_call(call: Function, parallel: Any, /, iterable: Iterable[Any]) -> Any:
    # joblib sizes its batches by timing, so each call in them needs a key of its own.
    key = streams.draw("task")
    calls = (
        (Task(function, streams.derive(key, index), parallel.n_jobs), args, kwargs)
        for index, (function, args, kwargs) in enumerate(iterable)
    )
    with streams.using(streams.derive(key, "workers")):
        return call(parallel, list(calls) if isinstance(iterable, Sized) else calls)
