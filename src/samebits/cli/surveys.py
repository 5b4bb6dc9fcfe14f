"""What `samebits catalog --measure` and `samebits probe` share."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from samebits.catalog import Entry
from samebits.cli.conventions import echo
from samebits.tools.bench.worker import Worker
from samebits.tools.probe.survey.findings import ProbedEntry, Settings
from samebits.tools.probe.survey.runner import Survey

Render = Callable[[dict[str, Any], Sequence[ProbedEntry]], Iterator[str]]

device_option = click.option(
    "--device", type=click.Choice(["cuda", "cpu"]), help="Where to probe. By default the GPU, where there is one."
)


def runs_option(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--runs", type=click.IntRange(min=2), help=f"Calls to compare each way; {default} by default.")


def run(entries: Sequence[Entry], settings: Settings, render: Render, as_json: bool) -> list[ProbedEntry]:
    """Probes the entries in a child process, and prints what it found."""
    worker = Worker()
    try:
        survey = Survey(settings, worker)
        try:
            findings = [survey.examine(entry) for entry in _with_progress(entries)]
        finally:
            survey.without_vectors.stop()
    finally:
        worker.stop()
    if as_json:
        echo(json.dumps({"machine": survey.machine, "findings": [each.to_dict() for each in findings]}, indent=2))
    else:
        echo("\n".join(render(survey.machine, findings)))
    return findings


def _with_progress(entries: Sequence[Entry]) -> Iterator[Entry]:
    if not sys.stderr.isatty():
        yield from entries
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(entries))
        for entry in entries:
            progress.update(task, description=f"{entry.name:32}", refresh=True)
            yield entry
            progress.advance(task)
