"""Lets a job that Hydra runs in another process draw what it would alone, if it has a seed of its own.

A seed is a job's own if it is the first that the job sets, and no earlier job has that number among its overrides.
Any other job keeps its worker's or its task's streams, so no two jobs share theirs.
"""

import os
from collections.abc import Sequence
from typing import Any

from samebits._patching import Function, Patcher
from samebits.mode.rng import streams

_SEEDED = (*streams.GLOBAL_GENERATORS, "private", "gymnasium", "samebits")
_patch = Patcher("launcher", "let a sweep's job draw what it would alone")


def for_sweepers(module: Any) -> None:
    def note_jobs(original: Function, sweeper: Any, /, batch: Sequence[Sequence[str]]) -> None:
        original(sweeper, batch)
        source = streams.current()
        # After a seed at the top of the script, no job's is the first.
        if source.seeds or getattr(sweeper, "hydra_context", None) is None:
            return
        # The context travels to each job. `numbers` holds those that each job is the first to have.
        _, _, numbers = vars(sweeper.hydra_context).setdefault("_samebits_sweep", (os.getpid(), source.key, []))
        taken = set().union(*numbers)
        for overrides in batch:
            values = (override.rpartition("=")[2] for override in overrides)
            numbers.append({int(value) for value in values if value.isdecimal()} - taken)
            taken |= numbers[-1]

    _patch.wrap(module.Sweeper, "validate_batch_is_legal", note_jobs)


def for_jobs(utils: Any) -> None:
    def run_job(original: Function, /, task_function: Function, config: Any, *args: Any, **kwargs: Any) -> Any:
        context = args[2] if len(args) > 2 else kwargs.get("hydra_context")
        pid, key, numbers = getattr(context, "_samebits_sweep", (os.getpid(), 0, []))
        if pid != os.getpid() and config.hydra.job.num < len(numbers):
            source = streams.current()
            own = (streams.seed_digest(name, number) for name in _SEEDED for number in numbers[config.hydra.job.num])
            source.keys = dict.fromkeys(own, key) | {"": source.key}
        return original(task_function, config, *args, **kwargs)

    _patch.wrap(utils, "run_job", run_job)
