"""Results as lines for a terminal. Columns have fixed widths, so each row can be printed as it finishes."""

import re
from collections.abc import Iterator, Sequence

import click

from samebits.tools.bench.results import Machine, Measurement, Row
from samebits.tools.bench.targets import caveats, time_allowed

_MOST_KERNELS = 12
_COLOURS = {"met": "green", "missed": "red", "raises": "yellow", "failed": "red"}


def heading(machine: Machine) -> str:
    versions = {"torch": machine.torch, "Triton": machine.triton, "CUDA": machine.cuda, "samebits": machine.samebits}
    parts = [machine.device, *(f"{name} {version}" for name, version in versions.items() if version)]
    parts.append(f"copy {machine.copy_gb_per_s:.0f} GB/s")
    if machine.across != "runs":
        parts.append(f"across {machine.across}")
    if machine.scale != 1:
        parts.append(f"scale {machine.scale:g}")
    return ", ".join(parts) + "\nx: time over default's. [a/b]: a distinct outputs in b runs, where a is not 1.\n"


class Table:
    def __init__(self, workloads: Sequence[str], variants: Sequence[str]) -> None:
        self.columns = {"workload": -max(map(len, ["workload", *workloads]))} | {
            name: max(len(name), 17) for name in variants
        }
        if "samebits" in variants:
            self.columns |= {"error": 5, "kernels": 7} if "calling_thread" in variants else {}
            self.columns |= {"ms": 7, "target": 7, "verdict": 7, "of copy": 7, "gap": 5}
        self.columns["peak MiB"] = 11

    def header(self) -> str:
        return click.style(self._line({name: name for name in self.columns}), bold=True)

    def lines(self, row: Row) -> Iterator[str]:
        cells = {"workload": row.workload} | {name: _cell(each) for name, each in row.variants.items()}
        peaks = [each.peak_mib for name, each in row.variants.items() if name in row.compared]
        cells["peak MiB"] = "/".join(_number(peak, ".0f") for peak in peaks)
        ours = row.variants.get("samebits")
        if ours is not None:
            cells |= {"ms": _number(ours.ms, ".3f"), "verdict": row.verdict or "-"}
            cells |= {"target": time_allowed(row.target, row.target_extra_us)}
            cells |= {
                "error": _number(ours.ratio_error, ".3f"),
                "kernels": _number(ours.ratio_to_calling_thread, ".3f"),
            }
            cells |= {"of copy": _number(ours.bandwidth_share, ".0%"), "gap": _number(ours.gap_to_default, ".0e")}
        yield f"{self._line(cells)}  {' '.join(ours.mechanisms if ours else ())}".rstrip()
        for label, variants in row.parts.items():
            cells = dict.fromkeys(self.columns, "") | {name: _cell(each) for name, each in variants.items()}
            yield self._line(cells | {"workload": f"  {label}"}).rstrip()
        if ours is not None and ours.ms and "tf32" in row.variants and (with_tf32 := row.variants["tf32"].ms):
            yield f"    samebits: {ours.ms / with_tf32:.2f}x the time with TF32"
        if row.exceeds_memory:
            yield f"    samebits: more than {row.target_memory:g}x the default's peak memory"
        messages: dict[str, list[str]] = {}
        for name, each in row.variants.items():
            if each.message and (each.status == "failed" or each is ours):
                messages.setdefault(each.message, []).append(name)
        yield from (f"    {', '.join(names)}: {message}" for message, names in messages.items())

    def _line(self, cells: dict[str, str]) -> str:
        padded = []
        for name, width in self.columns.items():
            cell = cells.get(name, "-")
            text = cell.rjust(width) if width > 0 else cell.ljust(-width)
            padded.append(click.style(text, fg=_COLOURS[cell]) if cell in _COLOURS else text)
        return " ".join(padded)


def footer(rows: Sequence[Row]) -> str:
    verdicts = [row.verdict for row in rows if row.verdict]
    text = "No verdicts: they need a GPU, full size, and the default and samebits variants."
    if verdicts:
        text = f"{verdicts.count('met')} of {len(rows)} targets met."
    notes = caveats(row.workload for row in rows)
    if any("calling_thread" in row.variants for row in rows):
        notes.append("calling_thread: the default, with backward on the calling thread. kernels: samebits over that.")
    if any(row.area == "batches" for row in rows):
        notes.append(
            'In the area "batches", samebits runs at that level. A row over several M is their geometric mean.'
        )
    if any(row.area == "hardware" for row in rows):
        notes.append('In the area "hardware", samebits runs at that level. It draws other dropout, which widens gap.')
    if any("ieee" in row.variants for row in rows):
        notes.append("ieee: the default with TF32 off. Where it ran, ratios and targets are over it.")
    text = "\n".join([*notes, text])
    failures = sum(row.failed for row in rows)
    return f"\n{text} {failures} of {len(rows)} workloads failed." if failures else f"\n{text}"


def profile_lines(row: Row) -> Iterator[str]:
    if row.profile_error:
        yield f"\n{row.workload}: profiling failed: {row.profile_error}"
    for variant, kernels in row.kernels.items():
        total, launches = (sum(kernel[key] for kernel in kernels) for key in ("microseconds", "launches"))
        yield f"\n{row.workload}, {variant}: {total:.1f} us in {launches:.0f} launches"
        ranked = sorted(kernels, key=lambda kernel: -kernel["microseconds"])
        for kernel in ranked[:_MOST_KERNELS]:
            yield f"{kernel['microseconds']:10.1f} us {kernel['launches']:3.3g}x  {short_name(kernel['name'])}"
        if rest := ranked[_MOST_KERNELS:]:
            yield f"{sum(kernel['microseconds'] for kernel in rest):10.1f} us       {len(rest)} more, listed by --json"


def short_name(kernel: str) -> str:
    """Drops namespaces, which would otherwise fill the line before the part that tells kernels apart."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", kernel)[:80]


def _cell(each: Measurement) -> str:
    if each.status != "ok":
        return each.status
    digits = 2 if each.ratio_error is None else 3
    time = (
        f"{each.ms:.3f}ms" if each.variant in ("default", "ieee") or each.ratio is None else f"{each.ratio:.{digits}f}x"
    )
    return time if each.distinct in (1, None) else f"[{each.distinct}/{each.runs}] {time}"


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
