"""Which of our kernels have run."""

from collections import Counter

# Calls served since the process began, by op ("index_add") and by op and mechanism ("index_add/segment").
ran: Counter[str] = Counter()


def count(op: str, mechanism: str) -> None:
    ran[op] += 1
    ran[f"{op}/{mechanism}"] += 1
