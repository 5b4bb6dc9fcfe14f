"""Keeps the mode in force when the code under it asks PyTorch for something else, and says so once."""

import functools

from samebits.mode import findings
from samebits.mode.compat import patches
from samebits.runtime import flags, holding


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until the mode is entered."""
    holding.hold_flags(_complain)
    patches.patch(holding.REASON, flags.INDUCTOR, "deterministic", holding.hold_inductor)


def _complain(request: str, effect: str) -> None:
    findings.warn_once(
        f"samebits ignored {request}, which {effect}. To let results vary, pass warn_only=True or deterministic=False "
        "to samebits.reproducible() around that code."
    )
