"""Whether ATen calls reach our kernels, and which of them have run.

Plain globals: thread-locals and context variables are unset on autograd's threads.
"""

from collections import Counter

on = False

# PyTorch's CPU kernels mostly repeat and beat our references, so only tests send CPU calls through the whole table.
all_on_cpu = False

# Calls served since the process began, by op ("index_add") and by op and mechanism ("index_add/segment").
ran: Counter[str] = Counter()


def count(op: str, mechanism: str) -> None:
    ran[op] += 1
    ran[f"{op}/{mechanism}"] += 1
