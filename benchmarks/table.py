"""Turns a CSV from `samebits bench --csv` into a Markdown table: python benchmarks/table.py RESULTS.csv"""

import argparse
import csv
from pathlib import Path

from chart import svg

from samebits.tools.bench import targets

Line = dict[str, str]

HEADER = (
    "Workload",
    "Default, ms",
    "Distinct outputs",
    "Flag",
    "Flag, no fill",
    "samebits",
    "Target",
    "Share of bandwidth",
    "Peak MiB, default / samebits",
)
NEEDED = ("workload", "area", "variant", "status", "ms", "ratio", "distinct", "runs", "device", "torch")


def number(line: Line, column: str, style: str) -> str:
    return format(float(line[column]), style) if line.get(column) else "-"


def ratio(line: Line) -> str:
    if line.get("status") != "ok":
        return line.get("status", "-")
    time = f"{number(line, 'ratio', '.2f')}x" if line["ratio"] else f"{number(line, 'ms', '.3f')} ms"
    return time if line["distinct"] == "1" else f"{time}, varies"


def allowed(line: Line) -> str:
    return targets.time_allowed(float(line["target"]), float(line.get("target_extra_us") or 0))


def cells(workload: str, variants: dict[str, Line]) -> list[str]:
    default, flag, nofill, ours = (variants.get(name, {}) for name in ("default", "flag", "flag_nofill", "samebits"))
    default = variants.get("ieee", default)
    ran = default.get("status") == "ok"
    verdict = {"met": ", met", "missed": ", **missed**"}.get(ours.get("verdict", ""), "")
    return [
        workload,
        number(default, "ms", ".3f") if ran else default.get("status", "-"),
        f"{default['distinct']} in {default['runs']}" if ran else "-",
        ratio(flag),
        ratio(nofill),
        ratio(ours),
        allowed(ours) + verdict if ours.get("target") else "-",
        number(ours, "bandwidth_share", ".0%"),
        f"{number(default, 'peak_mib', '.0f')} / {number(ours, 'peak_mib', '.0f')}",
    ]


def caption(line: Line) -> str:
    names = {"torch": "torch", "triton": "Triton", "cuda": "CUDA"}
    parts = [line["device"], *(f"{name} {line[column]}" for column, name in names.items() if line.get(column))]
    if line.get("scale", "1") != "1":
        parts.append(f"sizes scaled by {line['scale']}")
    return f"{', '.join(parts)}. A copy reaches {number(line, 'copy_gb_per_s', '.0f')} GB/s."


def unmeasured(target: targets.Target) -> list[str]:
    return [target.workload, *["-"] * 4, "not measured", targets.time_allowed(target.ratio, target.extra_us), "-", "-"]


def by_workload(lines: list[Line]) -> dict[str, dict[str, Line]]:
    workloads: dict[str, dict[str, Line]] = {}
    for line in lines:
        workloads.setdefault(line["workload"], {})[line["variant"]] = line
    return workloads


def markdown(lines: list[Line], wanted: list[targets.Target]) -> str:
    workloads = by_workload(lines)
    rows = [HEADER, ["---", *["---:"] * (len(HEADER) - 1)], *(cells(*each) for each in workloads.items())]
    rows += [unmeasured(target) for target in wanted if target.workload not in workloads]
    captions = dict.fromkeys(caption(line) for line in lines)
    return "\n".join([*captions, *targets.caveats(workloads), "", *(f"| {' | '.join(row)} |" for row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--area", help="only this area's rows")
    parser.add_argument("--all", action="store_true", help="also list the workloads that the file has no rows for")
    parser.add_argument("--svg", action="store_true", help="print a chart in place of the table")
    options = parser.parse_args()
    try:
        reader = csv.DictReader(options.results.read_text(encoding="utf-8-sig").splitlines(), restval="")
    except (OSError, UnicodeError) as error:
        parser.error(f"can't read {options.results}: {error}")
    if missing := [column for column in NEEDED if column not in (reader.fieldnames or ())]:
        parser.error(f"{options.results} has no column {missing[0]!r}; write it with `samebits bench --csv`")
    lines = [line for line in reader if options.area in (None, line["area"])]
    wanted = [target for target in targets.load() if options.all and options.area in (None, target.area)]
    if not lines and not wanted:
        parser.error(f"{options.results} has no rows" + (f" in area {options.area!r}" if options.area else ""))
    print(svg(by_workload(lines)) if options.svg else markdown(lines, wanted))


if __name__ == "__main__":
    main()
