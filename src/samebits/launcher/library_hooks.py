"""What some rows of `samebits.launcher.libraries` need beyond seeds for the generators of `random` and NumPy."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from samebits._patching import Function, Patcher
from samebits.launcher import global_generators, hydra_hooks, ray_hooks, shared_random
from samebits.mode.rng import streams

_patch = Patcher("launcher", "seed a library's own randomness")


def install() -> None:
    # A hook ends at the first name that it lacks, since its later patches may depend on that one.
    hooks = Patcher("launcher", _patch.reason, if_missing=_warn)
    for module, hook in HOOKS.items():
        hooks.when_imported(module, hook)


def _warn(missing: str) -> None:
    module, _, name = missing.rpartition(".")
    print(
        f"samebits: this release of {module} lacks {name!r}, so its random numbers may not repeat. Upgrade samebits.",
        file=sys.stderr,
    )


def _gymnasium(seeding: Any) -> None:
    def np_random(original: Function, /, seed: int | None = None) -> Any:
        # `env.reset(seed=...)` is often a script's only seed, and leaves the action space unseeded.
        if type(seed) is int:
            global_generators.follow("gymnasium", seed, unused_only=True)
        return original(seed)

    _patch.wrap(seeding, "np_random", np_random)


def _numba(numba: Any) -> None:
    helpers = numba._helperlib
    pointers = (helpers.rnd_get_py_state_ptr, helpers.rnd_get_np_state_ptr)

    def seed(value: int) -> None:
        for number, pointer in enumerate(pointers):
            helpers.rnd_seed(pointer(), streams.derive("numba", value, number).to_bytes(16))

    def states() -> object:
        return [helpers.rnd_get_state(pointer()) for pointer in pointers]

    global_generators.add("numba", seed, states, watched=False)
    global_generators.after_forks("numba")

    def type_of(function: Any, _: Any) -> Any:
        return numba.core.registry.cpu_target.typing_context.resolve_value_type(function.__wrapped__)

    # For a library that jits a function which it took with `from random import ...`.
    numba.extending.typeof_impl.register(shared_random.LibraryFunction, type_of)


def _optuna(optuna: Any) -> None:
    """A study that is resumed, or has several workers, must not try its first points again."""
    lazy = optuna.samplers._lazy_random_state.LazyRandomState

    def make_state(original: Function, state: Any, /, seed: int | None = None) -> None:
        original(state, seed)
        state._samebits_unseeded = seed is None

    def states(owner: Any) -> Iterator[Any]:
        for value in vars(owner).values():
            if isinstance(value, lazy):
                yield value
            elif isinstance(value, optuna.samplers.BaseSampler):
                yield from states(value)

    def make_trial(original: Function, trial: Any, /, study: Any, trial_id: int) -> None:
        global_generators.follow("optuna", study._storage.get_trial_number_from_id(trial_id))
        for state in states(study.sampler):
            if getattr(state, "_samebits_unseeded", False):
                key = streams.current().draw("optuna")
                state.rng.seed([key >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)])
        original(trial, study, trial_id)

    def optimize(original: Function, study: Any, /, *args: Any, **kwargs: Any) -> Any:
        # With n_jobs, Optuna drops the sampler's seed before it knows a trial's number.
        if kwargs.get("n_jobs", args[3] if len(args) > 3 else 1) != 1:
            global_generators.follow("optuna", study._storage.get_n_trials(study._study_id))
        return original(study, *args, **kwargs)

    _patch.wrap(lazy, "__init__", make_state)
    _patch.wrap(optuna.trial.Trial, "__init__", make_trial)
    _patch.wrap(optuna.study.Study, "optimize", optimize)


def _polars(polars: Any) -> None:
    def set_random_seed(original: Function, /, seed: int) -> None:
        original(seed)
        global_generators.note_seed("polars", seed)

    _patch.wrap(polars, "set_random_seed", set_random_seed)
    global_generators.add("polars", lambda seed: polars.set_random_seed(seed))


def _webdataset(webdataset: Any) -> None:
    """It takes its seeds from the clock and the pid."""
    filters, lists = webdataset.filters, webdataset.shardlists

    def shuffle(
        original: Function, /, data: Any, bufsize: int = 1000, initial: int = 100, *args: Any, **kwargs: Any
    ) -> Any:
        if not args and kwargs.get("rng") is None and kwargs.get("seed") is None:
            kwargs["seed"] = streams.draw("webdataset")
        return original(data, bufsize, initial, *args, **kwargs)

    def make_list(original: Function, shards: Any, /, urls: Any, seed: Any = None) -> None:
        original(shards, urls, streams.draw("webdataset") if seed is True else seed)

    def resample(original: Function, shards: Any) -> Any:
        if shards.deterministic:
            return original(shards)
        shards.epoch += 1
        seeded = copy.copy(shards)
        seeded.deterministic, seeded.seed = True, streams.derive(shards.seed, streams.draw("webdataset"))
        return original(seeded)

    _patch.wrap(filters, "_shuffle", shuffle)
    _patch.set(filters, "shuffle", filters.pipelinefilter(filters._shuffle))
    _patch.set(webdataset, "shuffle", filters.shuffle)
    _patch.wrap(lists.SimpleShardList, "__init__", make_list)
    _patch.wrap(lists.ResampledShards, "__iter__", resample)


HOOKS: dict[str, Callable[[Any], None]] = {
    "gymnasium.utils.seeding": _gymnasium,
    "hydra.core.utils": hydra_hooks.for_jobs,
    "hydra.plugins.sweeper": hydra_hooks.for_sweepers,
    "numba": _numba,
    "optuna": _optuna,
    "polars": _polars,
    "ray": ray_hooks.for_core,
    "ray.tune": ray_hooks.for_tune,
    "webdataset": _webdataset,
}
