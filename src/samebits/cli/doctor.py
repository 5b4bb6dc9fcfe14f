"""`samebits doctor`."""

import json

import click

from samebits.cli.conventions import echo
from samebits.cli.verdicts import json_option


@click.command(short_help="Check this machine's settings, and run short experiments on its math.")
@click.option("--patches", is_flag=True, help="List what samebits replaces in other packages, and do nothing else.")
@click.option("--import", "modules", multiple=True, metavar="MODULE", help="With --patches, import this module first.")
@json_option
def doctor(patches: bool, modules: tuple[str, ...], as_json: bool) -> None:
    """Print the machine's fingerprint, hold its environment against the mode's rules, and run short experiments.

    Exits with 1 if something keeps runs from repeating under the mode, and with 2 if an experiment could not run.
    """
    if modules and not patches:
        raise click.UsageError("--import needs --patches.")
    if patches:
        from samebits.tools.doctor.patches import as_text, collect

        listed = collect(modules)
        echo(json.dumps({"patches": [each._asdict() for each in listed]}, indent=2) if as_json else as_text(listed))
        return
    from samebits.tools.doctor.examination import doctor

    found = doctor()
    echo(json.dumps(found.to_dict(), indent=2) if as_json else str(found))
    raise click.exceptions.Exit({"healthy": 0, "unhealthy": 1, "inconclusive": 2}[found.verdict])
