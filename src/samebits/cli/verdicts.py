"""How `diff` and `check` deliver a result."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from samebits.cli import outputs
from samebits.cli.conventions import echo

if TYPE_CHECKING:
    from samebits.tools.diff.result import DiffResult
    from samebits.tools.diff.traces import Comparison

_COLOURS = {"identical": "green", "different": "red", "inconclusive": "yellow"}


def _writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    # Before the runs, which may take hours.
    if path is not None and not path.exists() and not os.access(path.absolute().parent, os.W_OK):
        raise click.BadParameter(f"can't write {str(path)!r}; give a file in a folder that exists and is writable")
    return outputs.PAGE.option(context, option, path)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of text.")
html_option = click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_writable,
    metavar="FILE",
    help="Also write one offline page.",
)

rounding_option = click.option(
    "--allow-rounding", is_flag=True, help="Exit with 0 if the runs are shown to differ by rounding alone."
)


class EarlyVerdict:
    """Prints the headline before the experiments, which may take hours."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        # What the final text need not repeat.
        self.shown = ""

    def tell(self, result: "DiffResult") -> None:
        from samebits.tools._text import printable
        from samebits.tools.diff.result import cause_line, headline

        line = printable(headline(result))
        if self._as_json:
            click.echo(line, err=True)
        else:
            echo(line, _COLOURS[result.verdict])
            self.shown = f"{line}\n"
        if sys.stderr.isatty() and result.cause is not None:
            click.echo(printable(f"  {cause_line(result.cause)}. Testing; Ctrl-C keeps what is known."), err=True)


def deliver(
    result: "DiffResult",
    comparison: "Comparison | None",
    as_json: bool,
    html: Path | None,
    shown: str = "",
    status: int | None = None,
    allow_rounding: bool = False,
) -> NoReturn:
    from samebits.tools.diff.result import EXIT_STATUS

    if as_json:
        echo(json.dumps(result.to_dict(), indent=2))
    elif shown and str(result).startswith(shown):
        echo(str(result).removeprefix(shown))
    else:
        echo(str(result), _COLOURS[result.verdict])
    if html is not None:
        from samebits.tools.diff.page import page_of

        outputs.write_page(html, page_of(result, comparison))
    allowed = allow_rounding and result.size is not None and result.size.kind == "rounding"
    raise click.exceptions.Exit(status or (0 if allowed else EXIT_STATUS[result.verdict]))
