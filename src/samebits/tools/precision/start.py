"""Begins and ends audits: for a block of code, and for a whole process under `samebits precision`."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from samebits._patching import imports
from samebits.errors import SamebitsError
from samebits.launcher import handover
from samebits.mode.settings import checked_integer
from samebits.tools._text import counted
from samebits.tools.precision.advice import conclude
from samebits.tools.precision.result import PrecisionAudit


@contextmanager
def audit_precision(*, every: int | None = None) -> Iterator[PrecisionAudit]:
    """Measure the error of TF32, and the time that it saves, at each line of the block. Its results don't change.

    Without a GPU that has TF32, its rounding is emulated. The audit is filled in when the block ends.

    Args:
        every: Measure every so many calls of a line. By default calls 1, 8, 64 and so on.
    """
    from samebits.tools.precision import interception
    from samebits.tools.precision.auditor import Auditor

    every = None if every is None else checked_integer("every", every, 1, 10**9)
    if interception.auditor is not None:
        raise SamebitsError("An audit is under way. End it before starting another.")
    interception.install()
    audit, auditor = PrecisionAudit(), Auditor(every)
    interception.auditor = auditor
    try:
        yield audit
    finally:
        interception.auditor = None
        audit.device = auditor.device
        audit.notes = [f"{counted(n, 'sample')} could not be measured: {why}." for why, n in auditor.skipped.items()]
        if auditor.half_calls:
            audit.notes.append(f"{counted(auditor.half_calls, 'call')} had half types, which TF32 doesn't touch.")
        if (override := os.environ.get("NVIDIA_TF32_OVERRIDE")) is not None:
            audit.notes.append(
                f"NVIDIA_TF32_OVERRIDE={override} overrules PyTorch's switches on a GPU. Unset it to compare."
            )
        conclude(audit, auditor.rows())


def start() -> None:
    """Runs before the user's code in each Python process of an audited command."""
    imports.after_import("torch", lambda _: imports.after_own_imports(_audit_this_process))


def _audit_this_process() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from samebits.tools.precision import interception

    plan, pid, block = json.loads(os.environ[handover.AUDIT]), os.getpid(), ExitStack()
    audit = block.enter_context(audit_precision(every=plan["every"]))
    steps = count(1)

    def after_step(*_: Any) -> None:
        if next(steps) >= plan["stop_after"]:
            sys.exit(0)

    def finish() -> None:
        if os.getpid() == pid:
            block.close()
            Path(plan["folder"], f"{pid}.json").write_text(json.dumps(asdict(audit)))

    if plan["stop_after"] is not None:
        register_optimizer_step_post_hook(after_step)
    os.register_at_fork(after_in_child=lambda: setattr(interception, "auditor", None))
    # Left empty if the process never gets to its exit handlers.
    Path(plan["folder"], f"{pid}.json").touch()
    atexit.register(finish)
