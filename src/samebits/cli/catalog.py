"""`samebits catalog`."""

import json

import click

from samebits.catalog import Entry, Group, entries, find, groups, text
from samebits.cli import surveys
from samebits.cli.conventions import across_option, echo
from samebits.cli.verdicts import json_option
from samebits.tools.probe.survey import findings
from samebits.tools.probe.survey.text import table


@click.command(short_help="Say which ops repeat, why the others don't, and what the mode does about them.")
@click.argument("name", required=False)
@click.option("--measure", is_flag=True, help="Probe the entries on this machine, by default and under the mode.")
@surveys.runs_option(20)
@surveys.device_option
@across_option("The level to describe.  [default: runs]")
@json_option
def catalog(
    name: str | None, measure: bool, runs: int | None, device: str | None, across: str | None, as_json: bool
) -> None:
    """List the catalog, or describe the entries for NAME: one of its own, a function or an ATen op.

    For example index_add, F.interpolate, torch.mv or aten.scatter_add_. With --measure, exits with 1 if this machine
    disagrees with the catalog, and with 2 if a probe could not run.
    """
    across = across or "runs"
    if not measure and (runs or device):
        raise click.UsageError(f"{'--runs' if runs else '--device'} is for probing; add --measure")
    if runs and across != "runs":
        changed = "batch" if across == "batches" else "machine"
        raise click.UsageError(f"--across {across} changes the {changed}, and repeats no call; leave out --runs")
    others = () if measure or across == "runs" else groups(name, across)
    chosen = _entries(name, across, others)
    if measure:
        found = surveys.run(chosen, findings.Settings(device, runs or 20, across=across), table, as_json)
        raise click.exceptions.Exit(findings.exit_status(found))
    if as_json:
        more = {} if across == "runs" else {"groups": [group.to_dict() for group in others]}
        echo(json.dumps({"entries": [entry.to_dict() for entry in chosen]} | more, indent=2))
    elif name is None:
        echo("\n".join(text.listing(chosen) if across == "runs" else text.listing_by_group(chosen, others, across)))
    else:
        echo("\n\n".join(map("\n".join, (*map(text.details, chosen), *map(text.group_details, others)))))


def _entries(name: str | None, across: str, others: tuple[Group, ...]) -> tuple[Entry, ...]:
    try:
        return entries(across) if name is None else find(name, across)
    except LookupError:
        if not others:
            raise
        return ()
