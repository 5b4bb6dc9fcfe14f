"""Gives each of Ray's tasks, actors and Tune trials its key when it is submitted, since timing picks its worker."""

import os
import warnings
from importlib import import_module
from typing import Any

from samebits._patching import Function, Patcher
from samebits.launcher import children
from samebits.mode.rng import streams

# The key travels as one more keyword argument, which the worker takes out again.
_KEYWORD = "_samebits_key"
_was_sent_a_key = False
_patch = Patcher("launcher", "give each task, actor and trial its own random numbers")


class _Keyed(dict[str, Any]):
    """A call's keyword arguments. Ray sends nothing for a function that takes none, unless these count as true."""

    key: int

    def __bool__(self) -> bool:
        return True


def for_core(ray: Any) -> None:
    def submit(
        original: Function, remote: Any, /, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        keyed = _Keyed(kwargs or {})
        keyed.key = streams.draw("ray")
        # The first call may start the cluster, which must not count among the caller's own threads and processes.
        with streams.using(streams.derive(keyed.key, "workers")):
            return original(remote, args, keyed, *rest, **options)

    def flatten(original: Function, /, parameters: Any, args: Any, kwargs: Any) -> Any:
        flat = original(parameters, args, kwargs)
        # A cluster that was running before may have workers without the launcher, which would pass the keyword on.
        node = ray._private.worker._global_node
        if isinstance(kwargs, _Keyed) and (_was_sent_a_key or (node is not None and node.head)):
            flat += [_KEYWORD, f"{kwargs.key:x}"]
        return flat

    def recover(original: Function, flat: Any) -> Any:
        global _was_sent_a_key
        args, kwargs = original(flat)
        if _KEYWORD in kwargs:
            _was_sent_a_key = True
            key = int(kwargs.pop(_KEYWORD), 16)
            # A restarted actor must not replay what it drew before it died. When that was is timing in any case.
            context = ray.get_runtime_context()
            # Ray's own property uses a name that it has deprecated.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                restarted = context.get_actor_id() is not None and context.was_current_actor_reconstructed
            children.begin(int.from_bytes(os.urandom(16)) if restarted else key)
        return args, kwargs

    _patch.wrap(ray._common.signature, "recover_args", recover)
    _patch.wrap(ray._common.signature, "flatten_args", flatten)
    _patch.wrap(ray.remote_function.RemoteFunction, "_remote", submit)
    _patch.wrap(ray.actor.ActorClass, "_remote", submit)


def for_tune(tune: Any) -> None:
    """Tune makes and reuses actors as resources come free, so a trial's key goes by its place in the experiment."""

    def add_trial(original: Function, controller: Any, /, trial: Any) -> None:
        if not hasattr(controller, _KEYWORD):
            setattr(controller, _KEYWORD, streams.draw("tune"))
        # A restored trial brings its own.
        vars(trial).setdefault(_KEYWORD, f"{streams.derive(getattr(controller, _KEYWORD), len(controller._trials)):x}")
        original(controller, trial)

    def describe(original: Function, info: Any, /, trial: Any) -> None:
        original(info, trial)
        setattr(info, _KEYWORD, getattr(trial, _KEYWORD, None))

    def set_status(original: Function, trial: Any, /, status: str) -> None:
        # A trial that is paused, or fails, goes on with new numbers.
        if status == trial.RUNNING != trial.status and hasattr(trial, _KEYWORD):
            setattr(trial, _KEYWORD, f"{streams.derive(getattr(trial, _KEYWORD)):x}")
        original(trial, status)

    def begin(original: Function, trainable: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = args[0] if args else kwargs.get("config") or kwargs.get("new_config")
        if key := getattr((config or {}).get(tune.result.TRIAL_INFO), _KEYWORD, None):
            children.begin(int(key, 16))
        return original(trainable, *args, **kwargs)

    _patch.wrap(import_module("ray.tune.execution.tune_controller").TuneController, "add_trial", add_trial)
    _patch.wrap(tune.experiment.trial._TrialInfo, "__init__", describe)
    _patch.wrap(tune.experiment.Trial, "set_status", set_status)
    _patch.wrap(tune.Trainable, "__init__", begin)
    _patch.wrap(tune.Trainable, "reset", begin)
