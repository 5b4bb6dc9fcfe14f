"""Rewrites what follows from the catalog and from benchmarks/results/ops.csv: python -m tests.catalog.regenerate"""

import csv
import io
from pathlib import Path

from samebits import catalog
from samebits.catalog import model, text

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "ops.csv"
COSTS = ROOT / "src" / "samebits" / "catalog" / "costs.csv"
PAGE = ROOT / "docs/reference/catalog.md"
MARK = "<!-- The rest is written by `python -m tests.catalog.regenerate`. -->\n"


def costs(results=RESULTS):
    """The results aren't shipped, so the package holds these few columns of them."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["workload", "ratio", "measured_on"])
    for line in csv.DictReader(results.read_text(encoding="utf-8").splitlines()):
        full_size_on_gpu = line["scale"] == "1" and not line["device"].startswith("CPU")
        if line["variant"] == "samebits" and line["ratio"] and line["distinct"] == "1" and full_size_on_gpu:
            writer.writerow([line["workload"], line["ratio"], f"{line['device']}, torch {line['torch']}"])
    return out.getvalue()


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def row(entry):
    costs = "<br>".join(f"{cost.workload}: {text.cost_of(cost)}" for cost in entry.costs)
    cells = [
        f"**{entry.name}**<br>{code(entry.functions)}",
        entry.why,
        entry.flag,
        entry.path,
        ", ".join(str(model.PROMISES.index(promise) + 1) for promise in entry.promises) or "none",
        costs or text.cost_range(entry),
    ]
    return f"| {' | '.join(cells)} |"


def page():
    entries = catalog.entries()
    lines = [f"Costs were measured on {text.machines_of(entries)}."]
    for heading, group in text.grouped(entries).items():
        path = "Instead" if group[0].owner == "none" else "Under the mode"
        lines += ["", f"### {heading}", ""]
        lines += [f"| Entry, reached from | By default | PyTorch's flag | {path} | Promises | Cost |", "|---" * 6 + "|"]
        lines += map(row, group)
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    COSTS.write_text(costs(), encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")
