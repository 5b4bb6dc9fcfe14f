"""`samebits diff`."""

from pathlib import Path

import click

from samebits.cli.verdicts import deliver, html_option, json_option, rounding_option


@click.command(short_help="Say where two recorded runs part, or how two reports differ.")
@click.argument("a")
@click.argument("b")
@rounding_option
@json_option
@html_option
def diff(a: str, b: str, allow_rounding: bool, as_json: bool, html: Path | None) -> None:
    """Compare two traces from `samebits record`, or two reports. It needs no torch and no GPU.

    It says whether traces part by rounding or by a real change.
    Exits with 0 if they are identical, 1 if they differ, and 2 if it can't tell.
    """
    from samebits.tools.diff.diffing import compare_files

    deliver(*compare_files(a, b), as_json, html, allow_rounding=allow_rounding)
