"""Entries as lines for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from samebits.catalog.grouping import Group
from samebits.catalog.model import Cost, Entry

_WIDTH = 120
_VERDICTS = {"safe": "Safe", "outside": "Outside the promise", "refused": "Refused"}
_OWNERS = {"samebits": "samebits' kernel", "pytorch": "PyTorch's kernel", "none": "no deterministic kernel"}


def heading_of(entry: Entry) -> str:
    if entry.owner == "none":
        return "Refused by the mode" if entry.under_mode == "raises" else "Still varies under the mode"
    if entry.owner == "samebits":
        return "Served by samebits' kernels"
    return "Repeatable as it stands" if entry.by_default == "repeats" else "Served by PyTorch under its flag"


def grouped(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(heading_of(entry), []).append(entry)
    return groups


def cost_of(cost: Cost) -> str:
    return "not measured" if cost.ratio is None else f"{cost.ratio:.2f}x"


def cost_range(entry: Entry) -> str:
    if entry.owner == "none":
        return "-"
    ratios = sorted(cost.ratio for cost in entry.costs if cost.ratio is not None)
    if not ratios:
        return "not measured"
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (ratios[0], ratios[-1])))
    return span if len(ratios) == len(entry.costs) else f"{span}, in part"


def promises_of(entry: Entry) -> str:
    return ", ".join(promise.replace("_", " ") for promise in entry.promises) or "none"


def machines_of(entries: Sequence[Entry]) -> str:
    return "; ".join(dict.fromkeys(cost.measured_on for entry in entries for cost in entry.costs if cost.measured_on))


def title_of(group: Group) -> str:
    return f"{_VERDICTS[group.verdict]}: {group.kind}"


def scope_of(group: Group) -> str:
    forms = ", in forms with no kernel of their own" * group.composite
    dtypes = "" if group.dtypes == "all" else f"; {group.dtypes} dtypes"
    return f"{' and '.join(group.devices)}; {', '.join(group.layouts)} tensors{dtypes}{forms}"


def listing_by_group(entries: Sequence[Entry], groups: Sequence[Group], across: str) -> Iterator[str]:
    names = max(len(entry.name) for entry in entries)
    yield "Served by samebits' kernels"
    for entry in entries:
        functions = textwrap.shorten(", ".join(entry.functions), _WIDTH - names - 4, placeholder=" ...")
        yield f"  {entry.name:{names}}  {functions}"
    for group in groups:
        yield from ("", *group_details(group))
        yield from textwrap.wrap(" ".join(group.ops), _WIDTH, initial_indent="    ", subsequent_indent="    ")
    yield f"\nAny other op with a kernel is refused. `samebits catalog --across {across} NAME` says more."


def group_details(group: Group) -> Iterator[str]:
    yield f"{title_of(group)} ({scope_of(group)})"
    yield f"  {group.why}"


def listing(entries: Sequence[Entry]) -> Iterator[str]:
    names = max(len(entry.name) for entry in entries)
    costs = max(len(cost_range(entry)) for entry in entries)
    for heading, group in grouped(entries).items():
        yield heading
        for entry in group:
            functions = textwrap.shorten(", ".join(entry.functions), _WIDTH - names - costs - 6, placeholder=" ...")
            yield f"  {entry.name:{names}}  {cost_range(entry):{costs}}  {functions}"
        yield ""
    yield f"Costs are times under the mode over the default's, on {machines_of(entries)}."
    yield "`samebits catalog NAME` says more, and `samebits catalog --measure` tests this machine."


def details(entry: Entry) -> Iterator[str]:
    costs = [f"{cost_of(cost)}: {cost.workload}" for cost in entry.costs] or [cost_range(entry)]
    facts = {
        "Reached from": [", ".join(entry.functions)],
        "Reached as": [", ".join(entry.reached_as)],
        "By default": [f"{entry.by_default.capitalize()}. {entry.why}"],
        "PyTorch's flag": [entry.flag],
        "The mode": [f"{entry.under_mode.capitalize()}, with {_OWNERS[entry.owner]}. {entry.path}"],
        "Promises": [promises_of(entry)],
        "Cost": costs,
        "Measured on": [machines_of([entry])],
    }
    if entry.across != "runs":
        facts = {"Reached from": facts["Reached from"], "Reached as": facts["Reached as"], "By default": [entry.why]}
        facts |= {f"Across {entry.across}": [entry.path], "Promises": [promises_of(entry)]}
    yield f"{entry.name}: {heading_of(entry)[0].lower()}{heading_of(entry)[1:]}"
    for label, paragraphs in facts.items():
        lines = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - 18, break_on_hyphens=False)]
        yield from (f"  {'' if number else label:16}{line}" for number, line in enumerate(lines))
