"""What varying the batch showed. A check reads it from each process's file, with no torch."""

from typing import Literal

import msgspec

from samebits.formats.trace.model import Site

SUFFIX = ".batches"

# An op rounds otherwise; the model mixes rows or looks at the batch's size; each row gets random numbers by its place;
# one batch gives two results; or none of these could be shown.
Reason = Literal["rounding", "mixing", "draws", "unrepeatable", "unknown"]


class Finding(msgspec.Struct, kw_only=True):
    reason: Reason
    # A sentence on the row that changed.
    change: str
    op: str | None = None
    module: str = ""
    site: Site | None = None
    # Whether the row's inputs to the op were found equal in both batches.
    confirmed: bool = False
    # Whether `across="batches"` was in force.
    under_level: bool = False
    step: int | None = None
    rank: int = 0

    @property
    def is_batch_norm(self) -> bool:
        return self.reason == "mixing" and "batch_norm" in (self.op or "")


class Findings(msgspec.Struct):
    """Of one process of a script."""

    # Calls of whole modules, and single ops outside those, whose rows were compared.
    calls: int = 0
    ops: int = 0
    in_modules: list[Finding] = []
    in_ops: list[Finding] = []
    # Modules that could not be run on another batch, each with the reason.
    skipped: dict[str, str] = {}
    # Differences with no known cause, or that may only show that the wrong dimension was taken for the batch.
    doubts: list[Finding] = []
