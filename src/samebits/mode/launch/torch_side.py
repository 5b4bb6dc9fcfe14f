"""What the launcher does in a process once it has imported torch."""

from importlib import import_module

import torch

from samebits.mode import seeding, stack, streams
from samebits.mode.launch import children, entropy
from samebits.mode.launch.handover import Run
from samebits.runtime import generators, tf32


def enter(run: Run, owns_report: bool) -> None:
    if run.tf32 is not None:
        tf32.apply(run.tf32)
    generators.replace_fresh_seeds(lambda: streams.draw("torch") % 2**63)
    if torch.distributed.is_available():
        # By name, as `sitecustomize` starts the recorder: that layer is above this one.
        import_module("samebits.distributed.launched").install(run.settings.reductions)
    # The script may have seeded `random` and NumPy by now, and keeps those seeds.
    stack.enter(run.settings, lasting=True, seed=False, owns_report=owns_report)
    seeding.use_whole_seed(torch.manual_seed(entropy.global_seed))
    children.before_worker_ends.append(stack.flush)
