"""The list of workloads, with the most that samebits may take on each as a multiple of default PyTorch's time."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files

from samebits.catalog import lookup

AREAS = ("sums", "sparse", "coverage", "language", "ordinary", "batches", "hardware")


@dataclass(frozen=True)
class Target:
    workload: str
    area: str
    ratio: float
    extra_us: float | None = None  # Allowed on top of the ratio.
    memory: float | None = None  # The most peak memory, as a multiple of the default's.

    @property
    def across(self) -> str:
        """The level that it is set for."""
        return self.area if self.area in ("batches", "hardware") else "runs"

    @property
    def on_cpu(self) -> bool:
        """Whether it is set for the CPU, and runs there even beside a GPU."""
        return self.workload.startswith("cpu ")

    @property
    def suits_repdl(self) -> bool:
        return self.workload == "step resnet18 float32"


def time_allowed(ratio: float, extra_us: float | None) -> str:
    return f"{ratio:g}x+{extra_us:g}us" if extra_us else f"{ratio:g}x"


def load() -> list[Target]:
    """Those of whole models and programs from targets.csv, and those of single ops from their catalog entries."""
    lines = files("samebits.tools.bench").joinpath("targets.csv").read_text(encoding="utf-8").splitlines()
    found = [
        Target(name, area, float(ratio), *(float(limit) if limit else None for limit in limits))
        for name, area, ratio, *limits in csv.reader(lines[1:])
    ]
    for row in lookup.rows().values():
        found += [Target(name, area, ratio) for area, named in row["bench"].items() for name, ratio in named.items()]
    return sorted(found, key=lambda target: (AREAS.index(target.area), target.workload.lower()))


def caveats(names: Iterable[str]) -> list[str]:
    """What must be said beside the figures of these workloads or models."""
    if not any(model in name for name in names for model in ("qwen3_next", "mamba2")):
        return []
    return [
        "The Qwen3-Next and Mamba-2 baselines are transformers' plain-torch fallbacks, "
        "unless flash-linear-attention or mamba-ssm is installed."
    ]


def select(names: Sequence[str] = (), areas: Sequence[str] = ()) -> list[Target]:
    """The workloads in any of `areas` that match any of `names`. A whole name picks one; a part picks all with it."""
    for area in areas:
        if area not in AREAS:
            raise ValueError(f"no area is called {area!r}; choose from {', '.join(AREAS)}")
    targets = [target for target in load() if not areas or target.area in areas]
    chosen: set[Target] = set()
    for name in names:
        whole = [target for target in targets if name.lower() == target.workload.lower()]
        matches = whole or [target for target in targets if name.lower() in target.workload.lower()]
        if not matches:
            within = f" in {' or '.join(areas)}" if areas else ""
            raise ValueError(f"no workload{within} has {name!r} in its name; `samebits bench --list` shows them all")
        chosen.update(matches)
    return [target for target in targets if not names or target in chosen]
