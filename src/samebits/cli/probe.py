"""`samebits probe`."""

import click

from samebits.catalog import find
from samebits.cli import surveys
from samebits.cli.conventions import across_option
from samebits.cli.verdicts import json_option
from samebits.tools.probe.survey import findings
from samebits.tools.probe.survey.text import in_full


@click.command(short_help="Test whether one op of the catalog repeats on this machine.")
@click.argument("op")
@surveys.runs_option(50)
@surveys.device_option
@across_option("The mode's level.  [default: runs]")
@json_option
def probe(op: str, runs: int | None, device: str | None, across: str | None, as_json: bool) -> None:
    """Call OP many times with colliding inputs: under the mode and, as controls, by default and on the CPU.

    OP is any name that `samebits catalog` takes. Exits with 1 if it varies under the mode, is refused or disagrees
    with the catalog, and with 2 if it could not run. For a call of your own, use samebits.probe in Python.

    Across hardware it compares digests between thread counts, instruction sets, the CPU and the GPU.
    """
    if runs and across == "hardware":
        raise click.UsageError("--across hardware changes the machine, and repeats no call; leave out --runs")
    chosen = find(op, "hardware" if across == "hardware" else "runs")
    settings = findings.Settings(device, runs or 50, cpu_control=True, across=across or "runs")
    found = surveys.run(chosen[:1] if chosen[0].name == op else chosen, settings, in_full, as_json)
    unsafe = any(each.mode is not None and findings.behaviour(each.mode) in ("varies", "raises") for each in found)
    untold = any(each.verdict == "skipped" for each in found)
    raise click.exceptions.Exit(1 if unsafe else findings.exit_status(found) or 2 * untold)
