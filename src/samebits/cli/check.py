"""`samebits check`."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from samebits.cli.conventions import ScriptCommand, across_option
from samebits.cli.verdicts import EarlyVerdict, deliver, html_option, json_option, rounding_option
from samebits.errors import SettingError

if TYPE_CHECKING:
    from samebits.tools.check.checking import Answer, Check


@click.command(cls=ScriptCommand, short_help="Run a script several times, and name the line where the runs part.")
@click.option("--runs", type=click.IntRange(2, 1000), default=3, metavar="N", help="Runs to compare.  [default: 3]")
@click.option(
    "--vary",
    multiple=True,
    metavar="WHAT",
    help="Also change, in turn: threads,workers,listing,hashseed,batch,hardware.",
)
@click.option("--reproducible", is_flag=True, help="Run the script as `samebits run` does.")
@across_option("As --reproducible, at this level.")
@click.option("--stop-after", type=click.IntRange(min=1), metavar="N", help="End each run after N steps.")
@click.option("--level", type=click.Choice(["op", "step"]), help="By default a million ops, then steps.")
@click.option(
    "--keep", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Keep traces, logs and files there."
)
@rounding_option
@json_option
@html_option
@click.pass_context
def check(
    ctx: click.Context,
    runs: int,
    vary: tuple[str, ...],
    reproducible: bool,
    across: str | None,
    stop_after: int | None,
    level: str | None,
    keep: Path | None,
    allow_rounding: bool,
    as_json: bool,
    html: Path | None,
) -> None:
    """Run a script as written in fresh processes. If the runs differ, find each cause and confirm it by experiment.

    The script runs several times, each from the same files, and yours stay as they are. What it sends over the network
    is sent each time. Exits with 0 if the runs are identical, 1 if they differ, and 2 if it can't tell.

    \b
    Examples:
      samebits check train.py --epochs 1
      samebits check --vary threads,listing --stop-after 50 train.py
      samebits check --vary batch eval.py
      samebits check --vary hardware --stop-after 5 train.py
      samebits check --html why.html -- torchrun --nproc-per-node 2 train.py
    """
    from samebits.launcher import command, handover

    # First, since the sandbox can't be imported on Windows.
    handover.require_bootable("samebits check")
    from samebits.tools._sandbox import processes
    from samebits.tools._sandbox.running import Sandbox
    from samebits.tools.check.checking import CONDITIONS, Check, Options
    from samebits.tools.check.runs import Runner

    conditions = tuple(dict.fromkeys(word.strip() for words in vary for word in words.split(",")))
    for word in conditions:
        if word not in CONDITIONS:
            raise click.BadParameter(f"can't vary {word!r}; choose from {', '.join(CONDITIONS)}", param_hint="--vary")
    options = Options(runs, conditions, reproducible or across is not None, level, stop_after, across)
    early = EarlyVerdict(as_json)
    with processes.interruptible():
        target = command.resolve(ctx.args)
        folder = _new_folder(keep)
        reproducers: list[Path] = []
        try:
            with Sandbox(folder) as sandbox, _progress() as announce:
                for sentence in sandbox.unprotected:
                    click.echo(f"samebits: {sentence}", err=True)
                runner = Runner(target, sandbox, folder, keep is not None, announce, to_the_end=allow_rounding)
                answer, interrupted = _answer(Check(runner, options, early.tell))
            _show_output(answer.log)
            reproducers = [Path(cause.reproducer).parent for cause in answer.result.causes if cause.reproducer]
            if keep is not None:
                click.echo(f"Traces, logs and the files that the runs wrote: {folder}", err=True)
            status = 130 if interrupted else None
            deliver(answer.result, answer.comparison, as_json, html, early.shown, status, allow_rounding)
        finally:
            if keep is None:
                _clear(folder, reproducers)


def _answer(check: "Check") -> tuple["Answer", bool]:
    """And whether Ctrl-C cut it short."""
    try:
        return check.answer(), False
    except KeyboardInterrupt:
        if (known := check.so_far()) is not None:
            return known, True
        # It may say why the script seemed stuck.
        _show_output(check.runner.log)
        raise


def _show_output(log: Path | None) -> None:
    """It may hold secrets, so it is no part of the result."""
    from samebits.tools._text import printable
    from samebits.tools.check.runs import last_output

    if log is not None and (output := last_output(log)):
        click.echo(printable("\n    ".join(["The script's output ends:", *output.splitlines()])), err=True)


def _clear(folder: Path, wanted: list[Path]) -> None:
    for path in set(folder.iterdir()) - set(wanted) if wanted else [folder]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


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
