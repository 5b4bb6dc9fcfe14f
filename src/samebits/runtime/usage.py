"""Which of our kernels have run."""

from collections import Counter
from collections.abc import Callable

from samebits.runtime.plans.sizes import dry_run, thread

_ran: Counter[str] = Counter()
# Each counts the calls that were served outside Python since it last did.
sources: list[Callable[[], None]] = []


def ran() -> Counter[str]:
    """Calls served since the process began, by op ("index_add") and by op and mechanism ("index_add/segment")."""
    for source in sources:
        source()
    return _ran.copy()


def count(op: str, mechanism: str, calls: int = 1) -> None:
    if thread.program is not None and (program := dry_run()) is not None:
        program.served.append((op, mechanism))
        return
    _ran[op] += calls
    _ran[f"{op}/{mechanism}"] += calls
