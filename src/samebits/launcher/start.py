"""Runs before the user's code in each Python process under the launcher. The mode itself waits for `import torch`."""

import atexit
import os
import sys

from samebits._patching import Patcher, imports
from samebits.launcher import (
    children,
    entropy,
    global_generators,
    handover,
    library_hooks,
    lineage,
    listing,
    pools,
    siblings,
)
from samebits.mode.rng import streams
from samebits.mode.settings import rank_from_environment, seed_for_rank


def start() -> None:
    run = handover.Run.load(os.environ[handover.RUN])
    streams.own_packages = run.own_packages
    streams.on_mode_seed.append(global_generators.note_mode)
    given = lineage.inherited()
    run = run._replace(settings=run.settings._replace(across=given.across or run.settings.across))
    key = streams.derive("run", run.settings.seed) if given.key is None else given.key
    label = siblings.label(run, given, key)
    children.become(streams.derive(key, label) if label else key)
    is_first = given.key is None and not label
    if is_first and not lineage.array_task():
        # So that `samebits run --seed 7` draws what `samebits.set_seed(7)` draws.
        global_generators.seed = seed_for_rank(run.settings.seed, rank_from_environment())
    # Ranks describe themselves. Loader workers and other helpers only add to their parent's report.
    owns_report = is_first or lineage.rank_label() != given.rank
    if given.key is None and run.settings.run_dir is not None:
        from samebits.launcher import progress

        progress.note_start(run.settings.run_dir)
    pid = os.getpid()

    def enter_mode() -> None:
        from samebits.launcher import torch_side

        with global_generators.quietly():
            torch_side.enter(run, owns_report and pid == os.getpid())

    listing.install(Patcher("launcher", "list directories in sorted order"))
    children.install()
    pools.install()
    entropy.install()
    library_hooks.install()
    imports.after_import("torch", lambda _: imports.after_own_imports(enter_mode))
    atexit.register(_check_nothing_missed)


def _check_nothing_missed() -> None:
    if missed := imports.missed():
        print(
            f"samebits: another import hook loaded {', '.join(missed)} without samebits seeing it, so this run may "
            "not repeat. Import them before that hook is installed.",
            file=sys.stderr,
        )
