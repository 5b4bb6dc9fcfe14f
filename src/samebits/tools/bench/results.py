"""What a benchmark run is asked and what it answers. Needs no torch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal

from samebits.tools.bench.targets import Target

# Thinking Machines' package of that name, which is timed beside `across="batches"` where it is installed.
PEER = "batch_invariant_ops"
# Microsoft's package of reproducible layers, likewise beside `across="hardware"`.
REPDL = "repdl"
ALL_VARIANTS = ("default", "ieee", "tf32", "calling_thread", "flag", "flag_nofill", PEER, REPDL, "samebits")
# What is timed unless the user chooses.
VARIANTS = ("default", "flag", "flag_nofill", "samebits")
ORDINARY_VARIANTS = ("default", "calling_thread", "samebits")


def baseline(variants: Collection[str]) -> str:
    """The variant that ratios and targets are over."""
    return "ieee" if "ieee" in variants else "default"


@dataclass(frozen=True)
class Settings:
    variants: tuple[str, ...] = ()  # Empty for those of each workload's area.
    device: str | None = None  # None picks the GPU where there is one.
    scale: float = 1.0
    budget: float = 0.15  # Seconds of timed calls for each variant of a workload.
    across: str = "runs"  # The level of the samebits variant.

    def variants_for(self, target: Target) -> tuple[str, ...]:
        usual: tuple[str, ...] = ORDINARY_VARIANTS if target.area == "ordinary" else VARIANTS
        if target.area == "batches":
            usual = ("default", PEER, "samebits") if find_spec(PEER) else ("default", "samebits")
        elif target.area == "hardware" and (target.on_cpu or "float32" not in target.workload):
            usual = ("default", "samebits")
        elif target.area == "hardware":
            peer = [REPDL] if target.suits_repdl and find_spec(REPDL) else []
            usual = ("ieee", "tf32", *peer, "samebits")
        return self.variants or usual

    def across_for(self, target: Target) -> str:
        return target.across if self.across == "runs" else self.across


@dataclass
class Machine:
    device: str
    torch: str
    triton: str | None
    cuda: str | None
    python: str
    samebits: str
    numerics_version: int
    scale: float
    copy_gb_per_s: float
    timestamp_utc: str
    across: str = "runs"


@dataclass
class Measurement:
    """One variant of one workload."""

    variant: str
    # "raises" is a refusal for want of a deterministic kernel; any other error is "failed".
    status: Literal["ok", "raises", "failed"] = "ok"
    ms: float | None = None
    ms_q1: float | None = None
    ms_q3: float | None = None
    timed_runs: int | None = None
    ratio: float | None = None
    distinct: int | None = None
    runs: int | None = None
    peak_mib: float | None = None
    scratch_mib: float | None = None
    bandwidth_share: float | None = None
    gap_to_default: float | None = None
    mechanisms: list[str] = field(default_factory=list)
    message: str | None = None
    # For ordinary programs. samebits' ratio to `calling_thread` is what our kernels cost or gain.
    ratio_error: float | None = None
    ratio_to_calling_thread: float | None = None


# Of a sweep over sizes: for each size, each variant's times.
Parts = dict[str, dict[str, Measurement]]


@dataclass
class Row:
    workload: str
    area: str
    target: float
    variants: dict[str, Measurement]
    verdict: Literal["met", "missed"] | None = None
    least_bytes: int | None = None
    # By variant, when profiled: name, launches and microseconds of each kernel.
    kernels: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    profile_error: str | None = None
    target_extra_us: float | None = None
    target_memory: float | None = None
    parts: Parts = field(default_factory=dict)

    @classmethod
    def of(cls, target: Target, variants: dict[str, Measurement]) -> "Row":
        row = cls(target.workload, target.area, target.ratio, variants)
        row.target_extra_us, row.target_memory = target.extra_us, target.memory
        return row

    @classmethod
    def failure(cls, target: Target, settings: Settings, message: str) -> "Row":
        variants = settings.variants_for(target)
        return cls.of(target, {variant: Measurement(variant, "failed", message=message) for variant in variants})

    @property
    def failed(self) -> bool:
        return any(measurement.status == "failed" for measurement in self.variants.values())

    @property
    def compared(self) -> tuple[str, str]:
        """The two variants behind the verdict."""
        return baseline(self.variants), "samebits"

    @property
    def exceeds_memory(self) -> bool:
        default, ours = (self.variants[name].peak_mib if name in self.variants else None for name in self.compared)
        return bool(self.target_memory and default and ours and ours > self.target_memory * default)

    def judge(self) -> None:
        """Sets the verdict. Only for full-size runs on the device and at the level that the target is set for."""
        ours = self.variants.get("samebits")
        if ours is None:
            return
        if ours.status != "ok" or ours.distinct != 1:
            self.verdict = "missed"
        elif ours.ratio is not None:
            usual = self.variants.get(self.compared[0])
            extra = (self.target_extra_us or 0) / 1e3 / ((usual and usual.ms) or math.inf)
            self.verdict = "met" if ours.ratio <= self.target + extra and not self.exceeds_memory else "missed"


def exit_status(rows: Sequence[Row]) -> int:
    """2 if anything failed to run; 1 if samebits missed a target, varied or refused; else 0."""
    if any(row.failed for row in rows):
        return 2
    ours = [row.variants["samebits"] for row in rows if "samebits" in row.variants]
    return int(any(row.verdict == "missed" for row in rows) or any(each.distinct != 1 for each in ours))


def is_refusal(raised: str) -> bool:
    """Whether an error, written as "Type: message", refuses an op for want of a repeatable path."""
    return raised.startswith("UnsupportedError") or "not have a deterministic implementation" in raised
