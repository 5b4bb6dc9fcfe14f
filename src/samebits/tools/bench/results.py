"""What a benchmark run is asked and what it answers. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.tools.bench.targets import Target

VARIANTS = ("default", "flag", "flag_nofill", "samebits")


@dataclass(frozen=True)
class Settings:
    variants: tuple[str, ...] = VARIANTS
    device: str | None = None  # None picks the GPU where there is one.
    scale: float = 1.0
    budget: float = 0.15  # Seconds of timed calls for each variant of a workload.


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

    @classmethod
    def failure(cls, target: Target, settings: Settings, message: str) -> "Row":
        variants = {variant: Measurement(variant, "failed", message=message) for variant in settings.variants}
        return cls(target.workload, target.area, target.ratio, variants)

    @property
    def failed(self) -> bool:
        return any(measurement.status == "failed" for measurement in self.variants.values())

    def judge(self) -> None:
        """Sets the verdict. Only for full-size runs on a GPU, which is what the targets are about."""
        ours = self.variants.get("samebits")
        if ours is None:
            return
        if ours.status != "ok" or ours.distinct != 1:
            self.verdict = "missed"
        elif ours.ratio is not None:
            self.verdict = "met" if ours.ratio <= self.target else "missed"


def exit_status(rows: Sequence[Row]) -> int:
    """2 if anything failed to run; 1 if samebits missed a target, varied or refused; else 0."""
    if any(row.failed for row in rows):
        return 2
    ours = [row.variants["samebits"] for row in rows if "samebits" in row.variants]
    return int(any(row.verdict == "missed" for row in rows) or any(each.distinct != 1 for each in ours))


def is_refusal(raised: str) -> bool:
    """Whether an error, written as "Type: message", refuses an op for want of a repeatable path."""
    return raised.startswith("UnsupportedError") or "not have a deterministic implementation" in raised
