"""`samebits precision`."""

import json
import signal
from pathlib import Path

import click

from samebits.cli.conventions import ScriptCommand, echo
from samebits.cli.outputs import write_page
from samebits.cli.verdicts import html_option, json_option


@click.command(cls=ScriptCommand, short_help="Measure the error of TF32, and the time it saves, at each line.")
@click.option(
    "--every", type=click.IntRange(1, 10**9), metavar="N", help="Measure every Nth call.  [default: 1, 8, 64...]"
)
@click.option(
    "--stop-after",
    type=click.IntRange(min=1),
    metavar="N",
    help="End the script after N optimizer steps, and undo its changes to files.",
)
@json_option
@html_option
@click.pass_context
def precision(ctx: click.Context, every: int | None, stop_after: int | None, as_json: bool, html: Path | None) -> None:
    """Run a script as written, and recompute a sample of its float32 products in float64. Its results don't change.

    Without a GPU that has TF32, its rounding is emulated. Ctrl-C ends the script and shows what was measured. Exits
    with 1 if TF32 is used where full precision is advised, and with 2 if the script fails or has no such product.

    \b
    Example:
      samebits precision --stop-after 100 --html tf32.html train.py --epochs 3
    """
    from samebits.launcher import command
    from samebits.tools.precision.command import audit_command

    audit, status = audit_command(command.resolve(ctx.args), every, stop_after, quiet=as_json)
    if status:
        audit.notes.append(f"The script ended with status {status}, so this covers only what ran until then.")
    echo(json.dumps(audit.to_dict(), indent=2) if as_json else str(audit))
    if html is not None:
        write_page(html, audit.to_html())
    if status not in (0, -signal.SIGINT) or not audit.rows:
        ctx.exit(2)
    ctx.exit(any(advice.action == "pin" and advice.now for advice in audit.advice))
