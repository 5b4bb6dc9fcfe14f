"""`samebits doctor`."""

import json

import click

from samebits.cli.conventions import echo, refusing
from samebits.cli.verdicts import json_option


@click.command(short_help="Check this machine's settings, and run short experiments on its math.")
@json_option
def doctor(as_json: bool) -> None:
    """Print the machine's fingerprint, hold its environment against the mode's rules, and run short experiments.

    Exits with 1 if something keeps runs from repeating under the mode, and with 2 if an experiment could not run.
    """
    with refusing():
        from samebits.tools.doctor.examination import doctor

        found = doctor()
        echo(json.dumps(found.to_dict(), indent=2) if as_json else str(found))
    raise click.exceptions.Exit({"healthy": 0, "unhealthy": 1, "inconclusive": 2}[found.verdict])
