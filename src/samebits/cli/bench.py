"""`samebits bench`."""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from samebits.cli.conventions import across_option
from samebits.cli.outputs import TIMINGS
from samebits.errors import SamebitsError
from samebits.tools.bench import files, targets, text
from samebits.tools.bench.results import ALL_VARIANTS, Row, Settings, exit_status
from samebits.tools.bench.runner import Runner
from samebits.tools.bench.worker import Worker


def _variants(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[str, ...]:
    if value is None:
        return ()
    names = [name.strip() for name in value.split(",")]
    for name in names:
        if name not in ALL_VARIANTS:
            raise click.BadParameter(f"no variant is called {name!r}; choose from {', '.join(ALL_VARIANTS)}")
    return tuple(name for name in ALL_VARIANTS if name in names)


def _positive(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter(f"{value:g} is out of range; give a finite number above 0")
    return value


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1)
@click.option("--area", "areas", multiple=True, metavar="AREA", help="Only this area's workloads. May be repeated.")
@click.option("--variants", callback=_variants, metavar="A,B", help=f"What to time, of {', '.join(ALL_VARIANTS)}.")
@click.option("--list", "list_only", is_flag=True, help="List the workloads and their targets, and stop.")
@click.option("--profile", is_flag=True, help="Afterwards, show the kernels of the default and samebits variants.")
@click.option("--scale", default=Settings.scale, callback=_positive, help="Multiply row and term counts by this.")
@click.option(
    "--budget", default=Settings.budget, callback=_positive, help="Seconds of calls per variant and workload."
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), help="By default the GPU, where there is one.")
@across_option("The level of the samebits variant.  [default: runs]")
@click.option(
    "--csv",
    "csv_path",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=TIMINGS.option,
    help="Also write the rows here.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of the table.")
def bench(
    names: tuple[str, ...],
    areas: tuple[str, ...],
    variants: tuple[str, ...],
    list_only: bool,
    profile: bool,
    scale: float,
    budget: float,
    device: str | None,
    across: str | None,
    csv_path: Path | None,
    as_json: bool,
) -> None:
    """Time default PyTorch, its deterministic flag and samebits.

    NAMES pick workloads by their whole name or a part of it. The sizes are meant for a data-centre GPU: on a CPU, try
    --scale 0.01. Exits with 1 if samebits misses a target, varies or refuses, and with 2 if a workload fails to run.
    """
    try:
        chosen = targets.select(names, areas)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if list_only:
        _list(chosen, as_json)
        return
    rows = _run(chosen, Settings(variants, device, scale, budget, across or "runs"), csv_path, profile, as_json)
    sys.exit(exit_status(rows))


def _list(chosen: list[targets.Target], as_json: bool) -> None:
    if as_json:
        listed = [
            {"workload": each.workload, "area": each.area, "target": each.ratio}
            | {"target_extra_us": each.extra_us, "target_memory": each.memory}
            for each in chosen
        ]
        click.echo(json.dumps(listed, indent=2))
        return
    width = max(len(each.workload) for each in chosen)
    for each in chosen:
        memory = f", {each.memory:g}x the memory" if each.memory else ""
        click.echo(f"{each.workload:{width}}  {each.area:8}  {targets.time_allowed(each.ratio, each.extra_us)}{memory}")


def _run(
    chosen: list[targets.Target], settings: Settings, path: Path | None, profile: bool, as_json: bool
) -> list[Row]:
    def show(*lines: str) -> None:
        if lines and not as_json:
            click.echo("\n".join(lines))

    with ExitStack() as stack:
        worker = Worker()
        stack.callback(worker.stop)
        runner = Runner(settings, worker)
        writer = None
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(TIMINGS.open(path))
            except OSError as error:
                raise SamebitsError(f"can't write {path} ({error.strerror}); give --csv another path") from None
            writer = files.CsvWriter(file, runner.machine)
        variants = [name for name in ALL_VARIANTS if any(name in settings.variants_for(each) for each in chosen)]
        table = text.Table([target.workload for target in chosen], variants)
        show(text.heading(runner.machine), table.header())
        rows = []
        for target in chosen:
            rows.append(runner.time(target))
            if writer is not None:
                writer.write(rows[-1])
            show(*table.lines(rows[-1]))
        show(text.footer(rows))
        if profile:
            for target, row in zip(chosen, rows, strict=True):
                runner.profile(target, row)
                show(*text.profile_lines(row))
    if as_json:
        click.echo(files.as_json(runner.machine, rows))
    return rows
