"""Runs before the user's code in each Python process under the launcher. The mode itself waits for `import torch`."""

import atexit
import os
import sys

from samebits.mode import streams
from samebits.mode.launch import children, entropy, handover, imports, listing, pools
from samebits.mode.settings import rank_from_environment, seed_for_rank


def start() -> None:
    run = handover.Run.load(os.environ[handover.RUN])
    rank, lineage = rank_from_environment(), os.environ.get(handover.LINEAGE)
    if lineage is None:
        children.become(streams.derive("run", run.settings.seed))
        # So that `samebits run --seed 7` draws what `samebits.set_seed(7)` draws.
        entropy.global_seed = seed_for_rank(run.settings.seed, rank)
        owns_report = True
    else:
        key, parent_rank = lineage.split()
        children.become(int(key))
        # Ranks describe themselves. Loader workers and other helpers only add to their parent's report.
        owns_report = children.rank_label() != parent_rank
    pid = os.getpid()

    def enter_mode() -> None:
        from samebits.mode.launch import torch_side

        torch_side.enter(run, owns_report and pid == os.getpid())

    listing.install()
    children.install()
    pools.install()
    entropy.install()
    imports.after_import("torch", lambda _: imports.after_own_imports(enter_mode))
    atexit.register(_check_nothing_missed)


def _check_nothing_missed() -> None:
    if missed := imports.missed():
        print(
            f"samebits: another import hook loaded {', '.join(missed)} without samebits seeing it, so this run may "
            "not repeat. Import them before that hook is installed.",
            file=sys.stderr,
        )
