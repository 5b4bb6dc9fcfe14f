"""What the launcher does in a process once it has imported torch."""

from importlib import import_module

import torch

from samebits.mode import findings, scope, seeding, stack, streams
from samebits.mode.launch import children, entropy
from samebits.mode.launch.handover import Run
from samebits.runtime import flags, generators, tf32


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
    flags.guard_cudnn_benchmark(_allow_benchmark)
    children.before_worker_ends.append(stack.flush)


def _allow_benchmark() -> bool:
    if not scope.is_enabled():
        return True
    findings.warn_once(
        "samebits run keeps torch.backends.cudnn.benchmark off, since it chooses convolutions by timing. "
        "The script's request to switch it on was ignored."
    )
    return False
