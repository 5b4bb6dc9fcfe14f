"""What the launcher does in a process once it has imported torch."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from samebits._patching import Patcher
from samebits._patching.imports import after_import
from samebits.launcher import callers, children, entropy, global_generators, lineage, shared_random
from samebits.launcher.handover import Run
from samebits.mode import stack
from samebits.mode.rng import seeding, streams
from samebits.runtime import generators, level, tf32

_patch = Patcher("launcher", "seed torch's generators that have no seed, and follow the seeds that the script sets")


def enter(run: Run, owns_report: bool) -> None:
    if run.tf32 is not None:
        tf32.apply(run.tf32)
    _seed_fresh_generators()
    _watch_seeds()
    after_import("torch._dynamo", _hide_from_compiler)
    if torch.distributed.is_available():
        # By name, as `sitecustomize` starts the recorder: that layer is above this one.
        import_module("samebits.distributed.launched").install(run.settings.reductions)
    # The script may have seeded `random` and NumPy by now, and keeps those seeds.
    stack.enter(run.settings, lasting=True, seed=False, owns_report=owns_report)
    lineage.current_level = level.across
    global_generators.add("torch", _seed, generators.cpu_words)
    children.before_worker_ends.append(stack.flush)


def _seed(seed: int) -> None:
    if "gpu" in streams.claimed or generators.capturing():
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
    seeding.use_whole_seed(torch.default_generator)


def _hide_from_compiler(dynamo: Any) -> None:
    """It would compile each of our hooks that a compiled function reaches."""
    for module in (callers, entropy, global_generators, shared_random, streams, sys.modules[__name__]):
        dynamo.trace_rules.add(module)


def _seed_fresh_generators() -> None:
    def seed(self: torch.Generator) -> int:
        value = (entropy.fresh("torch") or int.from_bytes(os.urandom(8))) % 2**63
        # It is no seed of the script's, so nothing else may follow it.
        with global_generators.quietly():
            self.manual_seed(value)
        return value

    # `torch.seed()` and `torch.cuda.seed()` end here too.
    _patch.set(torch.Generator, "seed", seed)


def _watch_seeds() -> None:
    def watched(note: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: torch.Generator, /, *args: Any) -> Any:
            result = original(self, *args)
            note(self is torch.default_generator, *args)
            return result

        return method

    def seeded(is_global: bool, seed: object) -> None:
        if is_global:
            global_generators.note_seed("torch", seed)
        else:
            global_generators.note_private_seed(seed)

    def saved_or_set(is_global: bool, state: object = None) -> None:
        if is_global:
            global_generators.note_state("torch", saved=state is None)

    def seed_gpus(original: Callable[[int], None], /, seed: int) -> None:
        original(seed)
        # Across hardware nothing may depend on a call that a script makes only where there is a GPU.
        global_generators.note_seed("gpu", seed, followed=level.across() != "hardware")

    def owner_of_gpu_state() -> str:
        return "torch" if level.across() == "hardware" else "gpu"

    _patch.replace(torch.Generator, "manual_seed", partial(watched, seeded))
    _patch.replace(torch.Generator, "get_state", partial(watched, saved_or_set))
    _patch.replace(torch.Generator, "set_state", partial(watched, saved_or_set))
    # A GPU's generator may take its seed much later, when the device starts.
    for module in (torch.cuda, torch.cuda.random, torch.xpu, torch.xpu.random, torch.mps):
        global_generators.watch_states(owner_of_gpu_state, module, "get_rng_state", "set_rng_state")
        for name in {"manual_seed", "manual_seed_all"} & vars(module).keys():
            _patch.wrap(module, name, seed_gpus)
