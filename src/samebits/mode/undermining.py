"""Finds settings that came too late to act, or that the code under the mode has undone."""

import os
import sys

from samebits.mode import environment, findings
from samebits.mode.settings import Settings
from samebits.runtime.flags import Flags

# Variables whose readers may have looked while the mode's value was in force.
_read_in_time: set[str] = set()
FLUSHED = (
    'This thread flushes subnormal numbers to zero, as no GPU does, so across="hardware" can\'t hold. Leave out '
    "torch.set_flush_denormal(True), or call it with False after importing a library that was built with -ffast-math."
)


def flushes_subnormals() -> bool:
    """Python's floats obey the same switch of the CPU."""
    return sys.float_info.min / 2 == 0


def note_read_in_time() -> None:
    _read_in_time.update(rule.name for rule in environment.RULES if rule.already_read())


def late_settings(in_force: bool) -> list[str]:
    """`in_force` says that the mode is on already."""
    late = [
        f"{rule.name} comes too late to act: {rule.reader}. Set {rule.name}={rule.default or 1} before Python starts, "
        "enter the mode earlier, or use `samebits run`."
        for rule in environment.RULES
        if not (in_force or os.environ.get(rule.name) or rule.name in _read_in_time) and rule.already_read()
    ]
    return late + _late_hash_seed()


def _late_hash_seed() -> list[str]:
    claimed = environment.parse_hash_seed(os.environ.get("PYTHONHASHSEED"))
    if claimed is None or environment.hash_seed() is not None:
        return []
    return [
        f"PYTHONHASHSEED={claimed} comes too late to act: Python reads it at start-up, so the order of sets of strings "
        "still changes from run to run. Set it before Python starts, or use `samebits run`."
    ]


def check_undisturbed(settings: Settings) -> None:
    """Say so if the code under the mode has undone part of it."""
    if not settings.deterministic:
        return
    now = Flags.current()
    messages = environment.faults(os.environ) + _late_hash_seed()
    if not now.deterministic or now.cudnn_benchmark:
        messages.append(
            "Native code switched PyTorch's deterministic flag off, or cudnn.benchmark on, under the mode, so the run "
            "may not repeat. Enter the mode after that code has run."
        )
    if settings.across == "hardware" and flushes_subnormals():
        messages.append(FLUSHED)
    for message in messages:
        findings.warn_once(message)
