"""The list of workloads, with the most that samebits may take on each as a multiple of default PyTorch's time."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Target:
    workload: str
    area: str
    ratio: float


def load() -> list[Target]:
    lines = files("samebits.bench").joinpath("targets.csv").read_text(encoding="utf-8").splitlines()
    return [Target(row["workload"], row["area"], float(row["target"])) for row in csv.DictReader(lines)]


def select(names: Sequence[str] = (), areas: Sequence[str] = ()) -> list[Target]:
    """The workloads in any of `areas` that match any of `names`. A whole name picks one; a part picks all with it."""
    targets = load()
    known = list(dict.fromkeys(target.area for target in targets))
    for area in areas:
        if area not in known:
            raise ValueError(f"no area is called {area!r}; choose from {', '.join(known)}")
    targets = [target for target in targets if not areas or target.area in areas]
    chosen: set[Target] = set()
    for name in names:
        whole = [target for target in targets if name.lower() == target.workload.lower()]
        matches = whole or [target for target in targets if name.lower() in target.workload.lower()]
        if not matches:
            within = f" in {' or '.join(areas)}" if areas else ""
            raise ValueError(f"no workload{within} has {name!r} in its name; `samebits bench --list` shows them all")
        chosen.update(matches)
    return [target for target in targets if not names or target in chosen]
