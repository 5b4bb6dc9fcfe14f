"""`samebits check`."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from samebits.cli.conventions import ScriptCommand, refusing
from samebits.cli.verdicts import deliver, html_option, json_option
from samebits.errors import SettingError


@click.command(cls=ScriptCommand, short_help="Run a script several times, and name the line where the runs part.")
@click.option("--runs", type=click.IntRange(2, 1000), default=3, metavar="N", help="Runs to compare.  [default: 3]")
@click.option(
    "--vary", multiple=True, metavar="WHAT", help="Also change, one at a time: threads,workers,listing,hashseed."
)
@click.option("--reproducible", is_flag=True, help="Run the script as `samebits run` does.")
@click.option("--stop-after", type=click.IntRange(min=1), metavar="N", help="End each run after N steps.")
@click.option("--level", type=click.Choice(["op", "step"]), help="By default a million ops, then steps.")
@click.option(
    "--keep", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Keep traces and logs there."
)
@json_option
@html_option
@click.pass_context
def check(
    ctx: click.Context,
    runs: int,
    vary: tuple[str, ...],
    reproducible: bool,
    stop_after: int | None,
    level: str | None,
    keep: Path | None,
    as_json: bool,
    html: Path | None,
) -> None:
    """Run a script as written in fresh processes. If the runs differ, find the cause and confirm it by experiment.

    The script runs several times, with all that it writes and sends. Exits with 0 if the runs are identical, 1 if
    they differ, and 2 if it can't tell.

    \b
    Examples:
      samebits check train.py --epochs 1
      samebits check --vary threads,listing --stop-after 50 train.py
      samebits check --html why.html -- torchrun --nproc-per-node 2 train.py
    """
    from samebits.diagnosis.checking import CONDITIONS, Check, Options
    from samebits.diagnosis.runs import Runner
    from samebits.mode.launch import command
    from samebits.sandbox import processes

    conditions = tuple(dict.fromkeys(word.strip() for words in vary for word in words.split(",")))
    for word in conditions:
        if word not in CONDITIONS:
            raise click.BadParameter(f"can't vary {word!r}; choose from {', '.join(CONDITIONS)}", param_hint="--vary")
    with refusing(), processes.interruptible():
        target = command.resolve(ctx.args)
        folder = _new_folder(keep)
        wanted = keep is not None
        try:
            with _progress() as announce:
                answer = Check(
                    Runner(target, folder, announce), Options(runs, conditions, reproducible, level, stop_after)
                ).answer()
            wanted |= answer.result.cause is not None and answer.result.cause.reproducer is not None
            if keep is not None:
                click.echo(f"Traces and logs: {folder}", err=True)
            deliver(*answer, as_json, html)
        finally:
            for unwanted in [folder] if not wanted else folder.glob("run*") if keep is None else ():
                shutil.rmtree(unwanted, ignore_errors=True)


def _new_folder(keep: Path | None) -> Path:
    """One of its own inside `keep`, so that nothing there is replaced."""
    try:
        if keep is not None:
            keep.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="samebits-check-", dir=keep)).absolute()
    except OSError as error:
        where = "a temporary folder" if keep is None else repr(str(keep))
        raise SettingError(f"Can't write traces in {where}: {error.strerror}. Give --keep a writable folder.") from None


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(text))
