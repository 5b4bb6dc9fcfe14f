"""What the catalog says of one op. docs/reference/catalog.md describes its JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

# In the order, and so with the numbers, of docs/reference/ops.md.
PROMISES = ("run_to_run", "defined_order", "across_devices", "accuracy", "across_releases")


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One row of `samebits bench`."""

    workload: str
    ratio: float | None = None
    """Time under the mode over the default's. None if it has not been measured."""
    measured_on: str | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An op, or a family of ops that vary for one reason. Its claims are about CUDA tensors unless it says so."""

    name: str
    across: str = "runs"
    """The level that it describes. Across batches, "varies" means with the batch, and across hardware with that."""
    functions: tuple[str, ...]
    """Public functions that reach it, forward or backward."""
    reached_as: tuple[str, ...]
    """Its names in the dispatcher and in traces, less the overload and a trailing underscore."""
    by_default: Literal["varies", "repeats"]
    why: str
    """The default path, and why it varies or doesn't."""
    flag: str
    """What `torch.use_deterministic_algorithms(True)` alone does."""
    under_mode: Literal["repeats", "raises", "varies"]
    owner: Literal["samebits", "pytorch", "none"]
    """Whose kernel runs under the mode."""
    path: str
    """The deterministic path, or what to do for want of one."""
    promises: tuple[str, ...]
    costs: tuple[Cost, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)
