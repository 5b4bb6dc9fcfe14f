"""What this machine showed for an entry, and whether that fits the catalog. Needs no torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from samebits.catalog import Entry
from samebits.tools.bench.results import is_refusal
from samebits.tools.probe.result import ProbeResult

Verdict = Literal["agrees", "not seen", "disagrees", "skipped", "failed"]


@dataclass(frozen=True)
class Settings:
    device: str | None = None  # None picks the GPU where there is one.
    runs: int = 20
    cpu_control: bool = False
    scale: float | None = None  # None suits the device.
    across: str = "runs"  # The mode's level.


@dataclass(frozen=True)
class ProbedEntry:
    name: str
    verdict: Verdict
    reason: str
    default: ProbeResult | None = None
    mode: ProbeResult | None = None
    mechanisms: tuple[str, ...] = ()  # those of our kernels that ran under the mode

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, which is the gap between a NaN and a number."""
        return asdict(self, dict_factory=lambda pairs: {k: "inf" if v == float("inf") else v for k, v in pairs})


class Digests(NamedTuple):
    """Of an entry's samples, by where they ran."""

    across_hardware: dict[str, str]
    control: dict[str, str]
    mechanisms: tuple[str, ...]
    instruction_set: str


def behaviour(result: ProbeResult) -> Literal["varies", "repeats", "raises", "fails"]:
    if result.distinct > 1:
        return "varies"
    if result.raised:
        return "raises" if is_refusal(result.raised) else "fails"
    return "repeats" if result.planted_noise_seen else "fails"


def judge(entry: Entry, default: ProbeResult, mode: ProbeResult, served: bool, gpu: bool) -> tuple[Verdict, str]:
    """`served` is whether the entry's own kernel ran. Seeing no variation never contradicts that an op can vary."""
    before, after = behaviour(default), behaviour(mode)
    if after == "varies" and entry.under_mode != "varies":
        return "disagrees", "it varies under the mode"
    if before == "varies" and entry.by_default == "repeats":
        return "disagrees", "it varies by default"
    if after == "raises" and entry.under_mode != "raises":
        return "disagrees", f"the mode refuses it: {_first_line(mode).partition(', but you set')[0]}"
    for where, result in (("under the mode", mode), ("by default", default)):
        if behaviour(result) == "fails" or (result is default and before == "raises"):
            return "failed", f"{where}: {_first_line(result)}"
    if after == "repeats" and entry.under_mode == "raises":
        return "disagrees", "the mode lets it run"
    if gpu and entry.owner == "samebits" and not served:
        return "disagrees", "samebits' kernel did not run"
    if after == "raises":
        return "agrees", "the mode refuses it, as listed"
    if entry.under_mode == "varies":
        seen = after == "varies"
        return ("agrees", "it varies under the mode, as listed") if seen else ("not seen", "it can vary, but did not")
    if entry.by_default == "repeats":
        return "agrees", "no variation seen either way"
    if before == "varies":
        return "agrees", "it varies by default, and not under the mode"
    return "not seen", "the control did not vary, so this shows little"


def judge_rows(moved: str, control: str, served: bool) -> tuple[Verdict, str]:
    """The first two list the changes that moved a row's bits, across batches and at the default level."""
    if moved:
        return "disagrees", f"a row's bits change across batches: {moved}"
    if not control:
        return "not seen", "no row's bits changed at the default level either, so this shows little"
    if not served:
        return "disagrees", "samebits' kernel did not run"
    return "agrees", "a row's bits change at the default level, and not across batches"


def judge_machines(found: dict[str, str], control: dict[str, str], served: bool) -> tuple[Verdict, str]:
    """Each has a digest by where it ran, across hardware and at the default level."""
    if len(set(found.values())) > 1:
        return "disagrees", "its digest is " + ", ".join(f"{digest} on {place}" for place, digest in found.items())
    same = f"{next(iter(found.values()))} on {', '.join(found)}"
    if not served:
        return "disagrees", "samebits' kernel did not run"
    if len(set(control.values())) < 2:
        return "not seen", f"{same}; the default level didn't differ either"
    return "agrees", f"{same}; the default level differs"


def _first_line(result: ProbeResult) -> str:
    return (result.raised or "its output is empty").splitlines()[0]


def exit_status(findings: Sequence[ProbedEntry]) -> int:
    """1 if the machine disagrees with the catalog; else 2 if a probe failed, or none could run; else 0."""
    counts = Counter(finding.verdict for finding in findings)
    return 1 if counts["disagrees"] else 2 if counts["failed"] or counts["skipped"] == len(findings) else 0
