"""Findings as lines for a terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click

from samebits.tools.probe.result import ProbeResult
from samebits.tools.probe.survey.findings import ProbedEntry, behaviour

_COLOURS = {"agrees": "green", "disagrees": "red", "failed": "red", "not seen": "yellow"}
_NO_GPU = "This ran on the CPU, so it says nothing about the GPU kernels that most of the catalog describes."
_COMPARE = "This ran on the CPU alone. The same command must print the same digests on any other machine."


def heading(machine: dict[str, Any]) -> str:
    threads = "" if machine["gpu"] else f", {machine['threads']} thread{'s' * (machine['threads'] != 1)}"
    across = "" if machine.get("across", "runs") == "runs" else f", across {machine['across']}"
    return f"{machine['device']}{threads}, torch {machine['torch']}{across}"


def table(machine: dict[str, Any], findings: Sequence[ProbedEntry]) -> Iterator[str]:
    width = max(len(finding.name) for finding in findings)
    counted = machine.get("across", "runs") == "runs"
    yield f"{heading(machine)}.{' a/b: a distinct outputs in b runs.' * counted}\n"
    yield click.style(f"{'entry':{width}}  {'default     mode  ' * counted}verdict", bold=True)
    for each in findings:
        verdict = click.style(f"{each.verdict:9}", fg=_COLOURS.get(each.verdict))
        cells = f"{_cell(each.default):>7}  {_cell(each.mode):>7}  " * counted
        yield f"{each.name:{width}}  {cells}{verdict}  {each.reason}"
    counts = ", ".join(f"{verdict}: {n}" for verdict, n in Counter(each.verdict for each in findings).items())
    yield f"\n{counts[0].upper()}{counts[1:]}."
    if not machine["gpu"]:
        yield _COMPARE if machine.get("across") == "hardware" else _NO_GPU


def _cell(result: ProbeResult | None) -> str:
    if result is None:
        return "-"
    return f"{result.distinct}/{result.runs}" if result.distinct else behaviour(result)


def in_full(machine: dict[str, Any], findings: Sequence[ProbedEntry]) -> Iterator[str]:
    for each in findings:
        yield click.style(f"{each.name}, on {heading(machine)}", bold=True)
        for label, result in (("Under the mode", each.mode), ("Control, by default", each.default)):
            if result is not None:
                yield textwrap.indent(f"{label}: {result}", "  ")
        if each.mode is not None:
            yield f"  samebits' kernels: {', '.join(each.mechanisms) or 'none ran'}"
        yield f"  Against the catalog: {click.style(each.verdict, fg=_COLOURS.get(each.verdict))}; {each.reason}"
    if not machine["gpu"]:
        yield _COMPARE if machine.get("across") == "hardware" else _NO_GPU
