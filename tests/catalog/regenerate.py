"""Rewrites what follows from the catalog and from benchmarks/results/ops.csv: python -m tests.catalog.regenerate"""

import csv
import io
import textwrap
from pathlib import Path

from samebits import catalog
from samebits.catalog import text

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "ops.csv"
COSTS = ROOT / "src" / "samebits" / "catalog" / "costs.csv"
PAGE = ROOT / "docs/reference/catalog.md"
GROUPED_PAGES = {across: ROOT / f"docs/reference/catalog-{across}.md" for across in ("batches", "hardware")}
MARK = "<!-- The rest is written by `python -m tests.catalog.regenerate`. -->\n"
OWNERS = ("samebits", "pytorch", "none")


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


def page():
    """Only the ops that a user must work around are described. `samebits catalog` describes the rest."""
    lines = []
    groups = text.grouped(sorted(catalog.entries(), key=lambda entry: entry.name))
    for heading, group in sorted(groups.items(), key=lambda item: (OWNERS.index(item[1][0].owner), item[0])):
        lines += ["", f"### {heading}", ""]
        if group[0].owner == "none":
            lines += [f"- `{entry.name}`: {entry.why} {entry.path}" for entry in group]
        else:
            lines += textwrap.wrap(code(entry.name for entry in group), 120)
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def grouped_page(across):
    def wrapped(names):
        return textwrap.wrap(code(names), 120)

    rows = [
        f"| {text.title_of(group)} | {group.why} | {len(group.ops)} | {code(examples(group))} |"
        for group in catalog.groups(None, across)
    ]
    lines = ["", *wrapped(sorted(entry.name for entry in catalog.entries(across))), "", "## The other ops", ""]
    lines += ["| Group | Why | Names | For example |", "|---|---|---|---|", *rows]
    return GROUPED_PAGES[across].read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def examples(group):
    public = [op for op in group.ops if not op.startswith("_")] or group.ops
    return sorted(sorted(public, key=len)[:3])


if __name__ == "__main__":
    COSTS.write_text(costs(), encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")
    for across, path in GROUPED_PAGES.items():
        path.write_text(grouped_page(across), encoding="utf-8")
